"""Qwen3-MoE and Mixtral compute what transformers does, with the same bits in the engine and in training."""

import copy
import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from patched_models import (
    SEQUENCES,
    TEMPERATURE,
    checked_rollout,
    forward_logprobs,
    padded,
    same_bits,
    small_engine,
    tiny_stock,
    with_lora,
)
from safetensors.torch import load_file
from tiny_models import TINY, TINY_EXPERTS, as_on_a_gpu, random_prompts, save_tiny, transformers_logprobs
from transformers import AutoModelForCausalLM

import truewarp
from truewarp.errors import InputError
from truewarp.models.synthetic import QWEN3_30B_A3B, as_transformers, random_decoder
from truewarp.models.weights import named_tensors
from truewarp.rollout.check import count_mismatches

FP32_TOLERANCE = 1e-4
VARIANTS = {
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3_moe-partly-dense": (
        "qwen3_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "attention_bias": True},
    ),
    "mixtral": ("mixtral", {"hidden_act": "gelu"}),
}
FAMILIES = ("qwen3_moe", "mixtral")


@pytest.fixture(scope="module", params=VARIANTS)
def tiny(request, tmp_path_factory):
    """A checkpoint's folder, and transformers' model of it, which tests must not change."""
    model_type, options = VARIANTS[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_tiny(folder, model_type, **options)


def distance(model, stock):
    with torch.no_grad():
        return (
            (torch.cat(model.logprobs(SEQUENCES)).cpu() - transformers_logprobs(stock, SEQUENCES)).abs().max()
        )


def backward(scores):
    (scores * torch.linspace(-1, 2, len(scores), device=scores.device)).sum().backward()


def gradients_of(model):
    """By their names in transformers."""
    if hasattr(model, "lm_head"):
        return {name: parameter.grad.float().cpu() for name, parameter in model.named_parameters()}
    holder = copy.deepcopy(model)
    for target, parameter in zip(holder.parameters(), model.parameters(), strict=True):
        target.data = parameter.grad.float().cpu()
    return named_tensors(holder)


def test_logprobs_and_gradients_match_in_fp32(tiny, device):
    folder, stock = tiny
    model, stock = truewarp.load_model(folder, device=device), copy.deepcopy(stock)
    patched = truewarp.patch(copy.deepcopy(stock).to(device))
    assert distance(model, stock) < FP32_TOLERANCE
    backward(transformers_logprobs(stock, SEQUENCES))
    backward(torch.cat(model.logprobs(SEQUENCES)))
    backward(transformers_logprobs(patched, SEQUENCES))
    for ours in (model, patched):
        torch.testing.assert_close(gradients_of(ours), gradients_of(stock), rtol=1e-3, atol=1e-3)


def test_that_match_fails_with_wrong_routing(tiny):
    folder, stock = tiny
    intact = truewarp.load_model(folder, device="cpu")
    experts = intact.config.experts
    for change in ({"top_k": experts.top_k - 1}, {"renormalize": not experts.renormalize}, None):
        broken = copy.deepcopy(intact)
        layer = next(layer for layer in broken.layers if layer.router is not None)
        if change:
            layer.config = replace(layer.config, experts=replace(experts, **change))
        else:
            layer.router.data[:2] = layer.router.data[[1, 0]]
        assert distance(broken, stock) > 100 * FP32_TOLERANCE, change


def follow_routing(leader, *followers):
    """Make stock models choose the experts that `leader` has just chosen, and weigh them for themselves."""

    def follow(chosen, router, inputs, outputs):
        ids = chosen.pop(0)
        weights = outputs[0].float().softmax(-1).gather(1, ids)
        if getattr(router, "norm_topk_prob", True):
            weights = weights / weights.sum(1, keepdim=True)
        return outputs[0], weights.to(outputs[1].dtype), ids

    for name, router in leader.named_modules():
        for follower in followers if name.endswith(".gate") else ():
            chosen = []
            router.register_forward_hook(
                lambda _, __, outputs, chosen=chosen: chosen.append(outputs[2].long())
            )
            follower.get_submodule(name).register_forward_hook(partial(follow, chosen))


def test_bf16_is_as_accurate_as_transformers(tiny, device):
    stock = copy.deepcopy(tiny[1]).to(device)
    for parameter in stock.parameters():
        parameter.data = parameter.data.bfloat16()
    exact, patched = copy.deepcopy(stock).float(), truewarp.patch(copy.deepcopy(stock))
    model = truewarp.load_model(tiny[0], device=device, dtype=torch.bfloat16)
    # Any rounding sends a few tokens to other experts, and that luck would outweigh all other errors.
    follow_routing(patched, stock, exact)
    sequences, results = random_prompts([128] * 2), []
    for each in (patched, model, stock, exact):
        scores = (
            torch.cat(model.logprobs(sequences)) if each is model else transformers_logprobs(each, sequences)
        )
        backward(scores)
        gradients = [gradient.flatten() for _, gradient in sorted(gradients_of(each).items())]
        results.append((scores.detach(), torch.cat(gradients)))
    for *ours, theirs, truth in zip(*results, strict=True):
        assert (
            max((each - truth).norm() for each in ours) <= 1.5 * (theirs - truth).norm() < 0.1 * truth.norm()
        )


def test_experts_load_one_by_one_and_fused(tiny, tmp_path):
    folder, stock = tiny
    stock.save_pretrained(tmp_path, save_original_format=False)
    published = (
        "block_sparse_moe.experts.3.w2" if stock.config.model_type == "mixtral" else "mlp.experts.3.down_proj"
    )
    assert f"model.layers.1.{published}.weight" in load_file(folder / "model.safetensors")
    assert "model.layers.1.mlp.experts.down_proj" in load_file(tmp_path / "model.safetensors")
    one_by_one, fused = (truewarp.load_model(each, device="cpu").state_dict() for each in (folder, tmp_path))
    torch.testing.assert_close(fused, one_by_one, rtol=0, atol=0)


def test_as_transformers_rebuilds_the_stock_model(tiny):
    folder, stock = tiny
    twin = as_transformers(truewarp.load_model(folder, device="cpu"))
    assert type(twin) is type(stock)
    torch.testing.assert_close(
        transformers_logprobs(twin, SEQUENCES), transformers_logprobs(stock, SEQUENCES)
    )


def test_a_patched_model_has_the_bits_of_the_decoder_that_it_saves(tiny, tmp_path, device):
    model = truewarp.patch(AutoModelForCausalLM.from_pretrained(tiny[0], dtype=torch.bfloat16).to(device))
    backward(checked_rollout(small_engine(model), model))
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    model.save_pretrained(tmp_path)
    before, after = (
        torch.cat(
            truewarp.load_model(each, device=device, dtype=torch.bfloat16).logprobs(
                SEQUENCES, temperature=TEMPERATURE
            )
        )
        for each in (tiny[0], tmp_path)
    )
    assert not same_bits(before, after)
    for side in ("left", "right"):
        assert same_bits(torch.cat(forward_logprobs(model, SEQUENCES, side)), after)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_engine_follows_master_weights_and_adapters_on_attention(family, device):
    model = truewarp.patch(tiny_stock(family, device, torch.float32), dtype=torch.bfloat16)
    engine = small_engine(model)
    before = checked_rollout(engine, model)
    model.model.layers[0].mlp.experts.down_proj.data.neg_()
    assert not same_bits(checked_rollout(engine, model), before)
    checked_rollout(engine, with_lora(model, target_modules=["q_proj", "o_proj"]))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_auxiliary_loss_is_that_of_transformers(tiny, device, checkpointing):
    stock = copy.deepcopy(tiny[1]).to(device)
    model, inputs = truewarp.patch(copy.deepcopy(stock)).train(), padded(SEQUENCES, device, "right")
    if checkpointing:
        model.gradient_checkpointing_enable()
    real, results = inputs["attention_mask"].bool().flatten(), []
    for each in (model, stock):
        outputs = each(**inputs, output_router_logits=True, use_cache=False)
        outputs.aux_loss.backward()
        logits = [layer[real] for layer in outputs.router_logits]
        results.append((logits, outputs.aux_loss, each.model.layers[1].mlp.gate.weight.grad))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert results[0][2].abs().max() > 1e-2


@pytest.fixture(
    params=[
        pytest.param((replace(TINY, experts=TINY_EXPERTS), "cpu"), id="tiny-cpu"),
        pytest.param((replace(TINY, experts=TINY_EXPERTS), "cuda"), id="tiny-cuda", marks=pytest.mark.gpu),
        pytest.param(
            (replace(QWEN3_30B_A3B, layers=2, vocab_size=8192), "cuda"),
            id="qwen3-cuda",
            marks=pytest.mark.gpu,
        ),
    ]
)
def decoder(request):
    config, device = request.param
    return random_decoder(config, device=device)


def test_rollouts_in_any_batch_have_the_bits_of_training(decoder):
    prompts = random_prompts([100, 90, *range(1, 39)], decoder.config.vocab_size)
    settings = [truewarp.Sampling(max_tokens=2 + i % 7, seed=i, ignore_eos=True) for i in range(len(prompts))]
    expected = truewarp.Engine(decoder, max_batch=64, pages=160).generate(prompts, settings)
    assert count_mismatches(decoder, expected, 1.0) == 0
    for options in ({"max_batch": 1}, {"max_batch": 7, "prefill_chunk": 16}, {"max_batch": 33}):
        engine = as_on_a_gpu(truewarp.Engine(decoder, pages=160, **options))
        done = engine.generate(prompts[::-1], settings[::-1])[::-1]
        assert [(one.tokens, one.logprobs) for one in done] == [
            (one.tokens, one.logprobs) for one in expected
        ]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 3000])
def test_a_sparse_layer_never_waits_for_the_gpu(tokens):
    decoder = random_decoder(replace(TINY, experts=TINY_EXPERTS), device="cuda")
    patched = truewarp.patch(as_transformers(decoder))
    x = torch.randn(tokens, TINY.hidden_size, device="cuda", dtype=decoder.dtype, requires_grad=True)
    layers = (decoder.layers[0].feed_forward, patched.model.layers[0].mlp)
    expected = torch.autograd.grad(layers[0](x), x, x)[0]
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = [torch.autograd.grad(layer(x), x, x)[0] for layer in layers]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(same_bits(gradient, expected) for gradient in found)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok 5 is not supported"),
        ("mixtral", {"num_local_experts": 2000}, "num_local_experts 2000 is not supported"),
        ("mixtral", {"num_local_experts": 5}, r"lacks tensors.*experts\.4\.w1"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step must be a positive integer"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, r"lacks tensors.*layers\.0\.mlp\.down_proj"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(tmp_path, family, changes, message):
    save_tiny(tmp_path, family)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        truewarp.load_model(tmp_path, device="cpu")


@pytest.mark.parametrize("target", ["mlp.experts.gate_up_proj", "mlp.gate.weight"])
def test_adapters_on_experts_and_routers_are_refused(target):
    model = with_lora(tiny_stock("qwen3_moe"), target_modules=["q_proj"], target_parameters=[target])
    with pytest.raises(InputError, match=rf"layers\.0\.{target.rpartition('.')[0]} is wrapped by peft"):
        truewarp.patch(model)


def test_a_routers_noise_is_refused_in_training():
    model = truewarp.patch(tiny_stock("mixtral", router_jitter_noise=0.1))
    with pytest.raises(InputError, match=r"router_jitter_noise 0\.1 is not supported in training"):
        forward_logprobs(model.train(), SEQUENCES)
