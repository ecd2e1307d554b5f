import dataclasses

import pytest
import torch

from truewarp import ops
from truewarp.ops.verification.suite import Draw
from truewarp.ops.weight_only.packing import from_codes

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def _parts(draw, bits, rows, columns, groups):
    codes = draw.integers(0, 2**bits, rows, columns).byte()
    return codes, draw.normal(rows, groups), draw.integers(0, min(2**bits + 1, 256), rows, groups).byte()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("groups", [1, 3, 6, 12])
def test_packed_codes_stand_for_their_weights(device, bits, groups):
    draw = Draw(device, torch.float16)
    (codes, scales, zeros), order = _parts(draw, bits, 21, 384, groups), draw.permutation(384)
    weight = from_codes(codes, scales, zeros, bits, order)
    stored = (codes.unflatten(1, (groups, -1)).double() - zeros[..., None]) * scales[..., None]
    assert weight.values.shape == (21, 384 * bits // 8)
    assert torch.equal(ops.dequantize(weight)[:, order], stored.flatten(1).half())
    picked = ops.linear(torch.eye(384, dtype=torch.float16, device=device), weight)
    assert torch.equal(picked[order].T, stored.flatten(1).half())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", ["uint2", "uint4", "uint8"])
def test_rounding_is_within_half_a_step_with_outliers_and_zero_rows(dtype, format):
    weights = Draw("cpu", dtype).normal(2, 6, 576)
    weights[0, 0], weights[0, 1], weights[0, 2, 5], weights[0, 3] = 0, weights[0, 1].abs() + 3, 2e4, 1e-7
    weight = ops.quantize(weights, format)
    assert weight.block == (1, 64)
    errors = (ops.dequantize(weight, out_dtype=torch.float32) - weights).abs().unflatten(-1, (9, 64))
    assert (errors <= 0.5001 * weight.scales.float()[..., None]).all()
    ranges = weights.float().unflatten(-1, (9, 64))[1].aminmax(dim=-1)
    assert (weight.scales[1] <= 1.01 * (ranges.max - ranges.min) / (2 ** int(format[4:]) - 1)).all()
    assert not ops.linear(weights[1], weight[0])[:, 0].any()


@pytest.mark.parametrize("device", DEVICES)
def test_a_weight_that_is_not_finite_spoils_only_its_own_column(device):
    draw = Draw(device, torch.bfloat16)
    weights = draw.normal(40, 576)
    weights[3, 570], weights[7, 0] = torch.nan, torch.inf
    product = ops.linear(draw.normal(5, 576), ops.quantize(weights, "uint4"))
    assert (~product.isfinite()).nonzero()[:, 1].tolist() == [3, 7] * 5


@pytest.mark.parametrize("device", DEVICES)
def test_a_column_that_order_puts_out_of_range_is_left_out(device):
    draw = Draw(device, torch.bfloat16)
    weight, x = ops.quantize(draw.normal(8, 64), "uint4"), draw.normal(3, 64)
    order = torch.arange(64, device=device)
    order[5], order[9] = -1, 1 << 40
    product = ops.linear(x, dataclasses.replace(weight, order=order))
    x[:, [5, 9]] = 0
    assert torch.equal(product, ops.linear(x, weight))


@pytest.mark.parametrize("format", ["uint2", "uint4", "uint8"])
def test_the_largest_fp16_weights_stay_finite(format):
    weights = torch.tensor([[65504.0, 0], [-65504, 0], [65504, -65504]]).half().repeat(1, 16)
    weight = ops.quantize(weights, format)
    assert ((ops.dequantize(weight).float() - weights).abs() <= 1.01 * weight.scales.float()).all()


def test_wrong_arguments_are_refused_by_name():
    draw = Draw("cpu", torch.bfloat16)
    codes, scales, zeros = _parts(draw, 4, 8, 128, 2)
    weight = from_codes(codes, scales, zeros, 4)
    for message, attempt in {
        "bits must be 2, 4 or 8": lambda: from_codes(codes, scales, zeros, 3),
        "codes must have dtype": lambda: from_codes(codes.int(), scales, zeros, 4),
        "scales must have one entry, or": lambda: from_codes(codes, draw.normal(8, 3), zeros, 4),
        r"scales must have shape \[8, 2\]": lambda: from_codes(codes, scales[:7], zeros, 4),
        "zeros must be a tensor": lambda: dataclasses.replace(weight, zeros=None),
        r"order must have shape \[128\]": lambda: dataclasses.replace(weight, order=torch.arange(64)),
        "block must be": lambda: ops.quantize(draw.normal(8, 128), "uint4", block=(1, 16)),
        "multiple of 128 columns, not 576": lambda: ops.quantize(
            draw.normal(8, 576), "uint4", block=(1, 128)
        ),
        r"block must be .* not \(1.0, 32.0\)": lambda: dataclasses.replace(weight, block=(1.0, 32.0)),
        "values must hold at least one block": lambda: ops.Quantized("Q4_K", torch.bfloat16, codes[:, :0]),
        "multiple of 32 columns, not 40": lambda: ops.quantize(draw.normal(8, 40), "uint2"),
        "weight must have a multiple of 16": lambda: ops.linear(codes[:, :40].float(), _int8(8, 40)),
        "x must be in floats or fp8": lambda: ops.linear(ops.quantize(draw.normal(1, 128), "int8"), weight),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            attempt()


def _int8(*shape, device="cpu"):
    return ops.quantize(torch.ones(shape, device=device), "int8")


@pytest.mark.gpu
def test_fp32_is_refused_on_a_gpu():
    with pytest.raises(TypeError, match="x must be bf16 or fp16"):
        ops.linear(torch.ones(1, 64, device="cuda"), _int8(8, 64, device="cuda"))


@pytest.mark.gpu
def test_experts_past_two_gibibytes():
    draw, experts = Draw("cuda", torch.bfloat16), 520
    last, x = ops.quantize(draw.normal(2048, 4096), "uint4"), draw.normal(5, 4096)
    parts = {name: getattr(last, name) for name in ("values", "scales", "zeros")}
    stacks = {name: part.new_zeros((experts, *part.shape)) for name, part in parts.items()}
    for name, stack in stacks.items():
        stack[-1] = parts[name]
    assert stacks["values"][:-1].numel() > 2**31
    offsets = torch.tensor([0] * experts + [5], device="cuda")
    assert torch.equal(
        ops.grouped_linear(x, dataclasses.replace(last, **stacks), offsets), ops.linear(x, last)
    )
