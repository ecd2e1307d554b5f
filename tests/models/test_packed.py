"""Checkpoints that are already quantised."""

import json
import re

import pytest
import torch
from packed_models import AWQ, FP8, gptq, save_packed
from safetensors.torch import load_file, save_file
from tiny_models import assert_same_bits_in_any_batch, random_prompts, save_tiny

from truewarp import load_model, ops
from truewarp.errors import InputError

UP = "model.layers.1.mlp.up_proj"
FAMILIES = {
    # No projection is a whole number of FP8's blocks, so none can be stacked.
    "qwen2": {"intermediate_size": 160},
    "llama": {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64},
    "qwen3_moe": {
        "hidden_size": 128,
        "moe_intermediate_size": 128,
        "num_experts": 4,
        "num_experts_per_tok": 2,
    },
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
}
CHECKPOINTS = {
    "gptq": ("qwen2", gptq(), ()),
    "gptq-2-bits": ("qwen2", gptq(2), ()),
    "gptq-8-bits-symmetric": ("qwen2", gptq(8, 64, sym=True), ("lm_head",)),
    "gptq-8-bits": ("llama", gptq(8, 128), ("lm_head",)),
    "gptq-v2-whole-rows": ("qwen2", gptq(4, -1, checkpoint_format="gptq_v2", desc_act=True), ()),
    "gptq-reordered": ("llama", gptq(4, 64, desc_act=True), ()),
    "gptq-reordered-short-last-group": ("qwen2", gptq(4, 128, desc_act=True), ("k_proj",)),
    "gptq-experts": ("qwen3_moe", gptq(), ()),
    "gptq-reordered-experts": ("mixtral", gptq(desc_act=True), ()),
    "gptq-unlike-experts": ("qwen3_moe", gptq(), ("experts.1.up_proj", "experts.2.")),
    "awq": ("qwen2", AWQ, ("lm_head",)),
    "awq-experts": ("mixtral", AWQ, ("lm_head",)),
    "fp8": ("llama", FP8 | {"scale_fmt": "ue8m0"}, ("lm_head",)),
    "fp8-ragged": ("qwen2", FP8 | {"modules_to_not_convert": ["k_proj"]}, ("k_proj",)),
    "fp8-experts": ("qwen3_moe", FP8, ("lm_head",)),
    "fp8-ragged-experts": ("mixtral", FP8, ("lm_head",)),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in FAMILIES}
    for family, options in FAMILIES.items():
        save_tiny(folders[family], family, vocab_size=272, **options)
    return folders


def decoded(projection):
    """Return a projection's weight as one matrix of floats, or one for each expert."""
    matrices = []
    for matrix in projection.matrices:
        weight = matrix.weight
        weight = ops.dequantize(weight) if isinstance(weight, ops.Quantized) else weight
        if matrix.orders is not None:
            weight = weight.scatter(2, matrix.orders[:, None].expand_as(weight), weight)
        matrices.append(weight)
    return torch.cat(matrices, -2)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_computes_with_the_weights_that_it_stands_for(originals, tmp_path, device, name):
    family, config, kept = CHECKPOINTS[name]
    model, twin = (
        load_model(folder, device=device)
        for folder in save_packed(originals[family], tmp_path, config, kept=kept)
    )
    assert model.dtype == torch.float16
    for layer, dense in zip(model.layers, twin.layers, strict=True):
        for part in ("qkv", "output", "gate_up", "down"):
            owners = [layer] if hasattr(layer, part) else layer.experts
            weight = torch.cat([decoded(getattr(owner, part)) for owner in owners])
            assert torch.equal(weight, getattr(dense, part))
    sequences = random_prompts([40, 23])
    with torch.no_grad():
        errors = (torch.cat(model.logprobs(sequences)) - torch.cat(twin.logprobs(sequences))).abs()
    # FP8 rounds the activations too. A median, because a close call may send a token to another expert.
    assert errors.median() < (0.15 if config["quant_method"] == "fp8" else 0.005)
    assert_same_bits_in_any_batch(model)


def test_projections_are_stacked_where_they_can_be(originals, tmp_path):
    def matrices(name):
        family, config, kept = CHECKPOINTS[name]
        model = load_model(
            save_packed(originals[family], tmp_path / name, config, kept=kept)[0], device="cpu"
        )
        return len(model.layers[0].qkv.matrices), len(model.layers[0].gate_up.matrices), model.quantization

    assert matrices("awq") == (1, 1, "uint4 weights in groups of 32")
    assert matrices("gptq-reordered") == (3, 2, "uint4 weights in groups of 64")
    assert matrices("fp8") == (1, 1, "fp8 weights in blocks of 128x128, fp8 activations in groups of 128")


def edit(folder, changes):
    path = folder / "model.safetensors"
    tensors = load_file(path) | changes
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, path)


def test_fused_fp8_experts_may_have_a_block_across_gate_and_up(tmp_path):
    stock = save_tiny(tmp_path, "qwen3_moe", moe_intermediate_size=96)
    tensors, stacks = stock.state_dict(), {}
    for name in [name for name in tensors if ".experts." in name]:
        stack = stacks[name] = ops.quantize(tensors[name].bfloat16(), "fp8", block=(128, 128))
        tensors |= {name: stack.values, f"{name}_scale_inv": stack.scales}
    save_file(tensors, tmp_path / "model.safetensors")
    stock.config.quantization_config = FP8
    stock.config.save_pretrained(tmp_path)
    (run,) = load_model(tmp_path, device="cpu").layers[1].experts
    assert torch.equal(
        decoded(run.gate_up), ops.dequantize(stacks["model.layers.1.mlp.experts.gate_up_proj"])
    )


def assert_refused(folder, message, **options):
    with pytest.raises(InputError, match=re.escape(message)):
        load_model(folder, device="cpu", **options)


def test_the_zero_biases_that_autogptq_adds_are_ignored(originals, tmp_path):
    folder, _ = save_packed(originals["qwen2"], tmp_path, gptq())
    edit(folder, {f"{UP}.bias": torch.zeros(160)})
    assert load_model(folder).layers[1].gate_up_bias is None


def words(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        (
            gptq(),
            {"scales": torch.ones(1, 160)},
            "scales is [1, 160], but its weight and quantization_config",
        ),
        (gptq(), {"qzeros": words(2, 40)}, "qzeros is [2, 40], but"),
        (gptq(), {"qzeros": None}, "qzeros, which quantization_config calls for"),
        (gptq(), {"qweight": None}, "qweight, which quantization_config calls for"),
        (gptq(), {"qweight": torch.ones(8, 160)}, "qweight is F32, not I32"),
        (gptq(), {"qweight": words(1280)}, "qweight is [1280], which is no matrix"),
        (gptq(), {"qweight": words(7, 160)}, "qweight holds 56 columns, which is not a multiple of 32"),
        (gptq(), {"g_idx": words(64)}, "g_idx must put 32 columns in each group"),
        (gptq(), {"g_idx": words(63)}, "g_idx is [63], but"),
        (gptq(desc_act=True), {"g_idx": None}, "g_idx, which quantization_config calls for"),
        (gptq(), {"weight": torch.ones(160, 64)}, "weight"),
        (AWQ, {"scales": torch.ones(160, 2)}, "scales is [160, 2], but"),
        (
            AWQ,
            {"qweight": words(96, 20), "qzeros": words(3, 20), "scales": torch.ones(3, 160)},
            "weight is [160, 96], not [160, 64]",
        ),
        (FP8, {"weight_scale_inv": torch.ones(1, 1)}, "weight_scale_inv is [1, 1], but"),
        (FP8, {"weight_scale_inv": None}, "weight_scale_inv, which quantization_config calls for"),
        (FP8, {"weight": torch.ones(160, 64)}, "weight is F32, not F8_E4M3"),
        (FP8, {"input_scale": torch.ones(1)}, "input_scale"),
    ],
    ids=lambda value: value.get("quant_method", "-".join(value)) if isinstance(value, dict) else "",
)
def test_a_wrong_tensor_is_named(originals, tmp_path, config, changes, message):
    folder, _ = save_packed(originals["qwen2"], tmp_path, config)
    edit(folder, {f"{UP}.{part}": tensor for part, tensor in changes.items()})
    assert_refused(folder, f"{UP}.{message}")


def test_an_option_that_cannot_be_honoured_is_named(originals, tmp_path):
    folder, _ = save_packed(originals["qwen2"], tmp_path, gptq(damp_percent=0.1, dynamic={"-:.*head": {}}))
    assert_refused(folder, "it is already quantised, so it cannot become int8", quantize="int8")
    assert_refused(folder, "dtype must be torch.bfloat16 or torch.float16", dtype=torch.float32)
    assert load_model(folder, dtype=torch.bfloat16).layers[0].down.matrices[0].weight.dtype == torch.bfloat16
    options = json.loads((folder / "config.json").read_text())
    for config, message in [
        ("gptq", "quantization_config must be a JSON object"),
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported (supported: fp8, gptq, awq)"),
        (gptq(3), "bits 3 is not supported"),
        (gptq(8), "qweight holds 80 columns"),
        (gptq(4, 16), "group_size 16 is not supported"),
        (gptq(4, 64), "scales is [5, 64], but its weight and quantization_config call for [3, 64]"),
        (gptq(checkpoint_format="marlin"), "checkpoint_format 'marlin'"),
        (gptq(dynamic={".*down": {"bits": 8}}), "dynamic"),
        (gptq(rotation="hadamard"), "unknown options (delete any that only record calibration): rotation"),
        (AWQ | {"version": "gemv"}, "version 'gemv'"),
        (AWQ | {"zero_point": False}, "zero_point False"),
        (FP8 | {"activation_scheme": "static"}, "activation_scheme 'static'"),
        (FP8 | {"weight_block_size": None}, "weight_block_size None"),
        (None, "qweight is I32"),
    ]:
        (folder / "config.json").write_text(json.dumps(options | {"quantization_config": config}))
        assert_refused(folder, message)
