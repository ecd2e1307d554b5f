"""An engine on a patched model's own tensors agrees with its forward, whatever happens to the model."""

import pytest
import torch
from patched_models import (
    SEQUENCES,
    TEMPERATURE,
    checked_rollout,
    forward_logprobs,
    roll_out,
    same_bits,
    small_engine,
    tiny_stock,
    with_lora,
)
from tiny_models import END, byte_tokenizer, save_tiny
from transformers import AutoModelForCausalLM

import truewarp

MASTERS = pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])


def patched(device, stored, family="qwen3", **options):
    return truewarp.patch(tiny_stock(family, device, stored, **options), dtype=torch.bfloat16)


def train(model, steps=2):
    """Assert that each step moves the log-probs, and that one engine follows with no sync."""
    engine, seen = small_engine(model), []
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trainable, lr=1e-2, fused=True)
    for _ in range(steps):
        scores = checked_rollout(engine, model)
        assert not any(same_bits(scores, earlier) for earlier in seen)
        seen.append(scores.detach())
        optimiser.zero_grad()
        scores.mean().backward()
        assert all(parameter.grad.any() for parameter in trainable)
        optimiser.step()


@MASTERS
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_the_engine_follows_the_optimiser(device, stored, family):
    train(patched(device, stored, family, tie_word_embeddings=family == "qwen3").train())


@MASTERS
@pytest.mark.parametrize("order", ["lora first", "patch first"])
def test_lora_keeps_the_bits(device, stored, order):
    if order == "lora first":
        model = truewarp.patch(with_lora(tiny_stock("qwen2", device, stored)), dtype=torch.bfloat16)
    else:
        model = with_lora(patched(device, stored, "qwen2"))
    model.gradient_checkpointing_enable()
    train(model.train())


def test_lora_computes_what_stock_peft_does():
    model = with_lora(tiny_stock(dtype=torch.float32))
    expected = torch.cat(forward_logprobs(model, SEQUENCES, "right"))
    found = torch.cat(forward_logprobs(truewarp.patch(model), SEQUENCES))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@MASTERS
def test_the_engine_follows_the_switches_of_lora(device, stored):
    base = patched(device, stored)
    engine = small_engine(base)
    plain = checked_rollout(engine, base)
    model = with_lora(base)
    adapted = checked_rollout(engine, model)
    assert not same_bits(adapted, plain)
    with model.disable_adapter():
        assert same_bits(checked_rollout(engine, model), plain)
    model.add_adapter("second", model.peft_config["default"])
    assert same_bits(checked_rollout(engine, model), adapted)
    model.set_adapter("second")
    second = checked_rollout(engine, model)
    assert not same_bits(second, adapted)
    base.model.layers[0].mlp.up_proj.set_scale("second", 3)
    assert not same_bits(checked_rollout(engine, model), second)
    model.merge_adapter()
    checked_rollout(engine, model)
    with model.disable_adapter():
        checked_rollout(engine, model)
    checked_rollout(engine, model.merge_and_unload())


@MASTERS
def test_replaced_storage_is_read(device, stored):
    model = patched(device, stored)
    engine = small_engine(model)
    before = checked_rollout(engine, model)
    # Kept alive, so that a stale graph would go on reading the old values.
    old = [parameter.data for parameter in model.parameters()]
    for parameter, values in zip(model.parameters(), old, strict=True):
        parameter.data = values * 1.1
    assert not same_bits(moved := checked_rollout(engine, model), before)
    model.load_state_dict({name: value * 0.8 for name, value in model.state_dict().items()}, assign=True)
    assert not same_bits(assigned := checked_rollout(engine, model), moved)
    model.lm_head.weight.data.mul_(2)
    assert not same_bits(doubled := checked_rollout(engine, model), assigned)
    engine.release_memory()
    assert same_bits(checked_rollout(engine, model), doubled)


@pytest.mark.gpu
@MASTERS
def test_updates_in_place_keep_the_graphs(stored):
    model = with_lora(patched("cuda", stored))
    engine = small_engine(model)
    roll_out(engine)
    graphs = dict(engine._runner.graphs._graphs)
    for parameter in model.parameters():
        parameter.data.mul_(1.1)
    checked_rollout(engine, model)
    assert graphs and graphs.items() <= engine._runner.graphs._graphs.items()


def test_autocast_and_inference_mode_do_not_reach_the_engine(device):
    model = patched(device, torch.float32)
    with torch.autocast(device, dtype=torch.float16), torch.inference_mode():
        engine = small_engine(model)
        inside = [done.logprobs for done in roll_out(engine)]
    assert torch.tensor(inside).flatten().tolist() == checked_rollout(engine, model).tolist()


def test_the_engines_decoder_trains_the_model(device):
    model = patched(device, torch.float32)
    engine = small_engine(model)
    roll_out(engine)
    scores = torch.cat(engine.model.logprobs(SEQUENCES, temperature=TEMPERATURE))
    assert same_bits(scores, torch.cat(forward_logprobs(model, SEQUENCES)))
    scores.sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_text_needs_a_stored_or_a_given_tokenizer(tmp_path):
    sampling = truewarp.Sampling(max_tokens=5, seed=0)
    unnamed = truewarp.patch(save_tiny(tmp_path, tokenizer=True))
    expected = small_engine(truewarp.load_model(tmp_path, device="cpu")).generate(["Hi"], sampling)
    loaded = small_engine(truewarp.patch(AutoModelForCausalLM.from_pretrained(tmp_path)))
    assert loaded.generate(["Hi"], sampling) == expected
    assert loaded.model.end_tokens == {END}
    assert small_engine(unnamed, tokenizer=byte_tokenizer()).generate(["Hi"], sampling) == expected
    with pytest.raises(ValueError, match="no tokenizer"):
        small_engine(unnamed).generate(["Hi"], sampling)
