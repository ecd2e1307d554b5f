"""The 8-bit linear against its definition, at its limits, and on the paths that other GPUs take."""

import dataclasses

import pytest
import torch

from truewarp import ops
from truewarp.ops.dispatch import use_reference
from truewarp.ops.scaled_gemm import MAX_INT8_DEPTH
from truewarp.ops.scaled_gemm.cases import ROW, SCALINGS, SQUARE, draw_operand
from truewarp.ops.verification.invariance import difference
from truewarp.ops.verification.suite import Draw
from truewarp.ops.verification.trials import suites
from truewarp.ops.verification.views import misaligned

FP32 = torch.float32


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def draw(request):
    return Draw(request.param, torch.bfloat16)


def _unscaled(format, codes, zeros=None):
    ones = torch.ones(len(codes), 1, device=codes.device)
    return ops.Quantized(format, torch.bfloat16, codes, ones, zeros=zeros)


def _call(draw, name, **sizes):
    return suites()["scaled_linear"].call(draw, fp32_out=True, **sizes, **SCALINGS[name])


@pytest.mark.parametrize("name", SCALINGS)
def test_the_reference_multiplies_what_the_operands_stand_for(name):
    call = _call(Draw("cpu", FP32), name, rows=7, n=150, k=300, bias=True)
    x, weight = (ops.dequantize(call[operand]).double() for operand in ("x", "weight"))
    with use_reference():
        torch.testing.assert_close(call()[0], (x @ weight.T + call["bias"]).float(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in SCALINGS if "int8" in name])
def test_int8_has_the_references_bits(draw, name):
    call = _call(draw, name, rows=37, n=272, k=576, bias=True)
    with use_reference():
        expected = call()
    assert difference(call(), expected) is None


def test_the_largest_int8_sums_are_exact(draw):
    lowest = torch.full((16, MAX_INT8_DEPTH), -128, dtype=torch.int8, device=draw.device)
    zeros = torch.full_like(lowest[:, :1], 127)
    product = ops.linear(_unscaled("int8", lowest, zeros), _unscaled("int8", lowest), out_dtype=FP32)
    assert (product == 255 * 128 * MAX_INT8_DEPTH).all()


def test_int8_sums_that_cancel_leave_nothing_behind(draw):
    """Half way they are past 2^24, where a sum in fp32 would start to round."""
    half = draw.integers(100, 128, 16, 4096).to(torch.int8)
    x, weight = torch.cat([half, half.flip(1)], 1), torch.cat([half, -half.flip(1)], 1)
    assert not ops.linear(_unscaled("int8", x), _unscaled("int8", weight), out_dtype=FP32).any()


def _check_every_fp8_code(device, place=lambda codes: codes):
    codes = torch.zeros(256, 16, dtype=torch.uint8, device=device)
    codes[:, 5] = torch.arange(256)
    every = place(codes).view(torch.float8_e4m3fn)
    values = every[:, 5].float()
    product = ops.linear(_unscaled("fp8", every), _unscaled("fp8", every), out_dtype=FP32)
    torch.testing.assert_close(product, values[:, None] * values, rtol=0, atol=0, equal_nan=True)


def test_every_pair_of_fp8_codes_multiplies_exactly(draw):
    _check_every_fp8_code(draw.device)


@pytest.mark.gpu
def test_gpus_without_fp8_products_widen_the_codes(monkeypatch):
    monkeypatch.setattr("truewarp.ops.scaled_gemm.launch.multiplies_fp8", lambda device: False)
    _check_every_fp8_code("cuda", misaligned)
    call = _call(Draw("cuda", torch.bfloat16), "fp8 blocks", rows=150, n=203, k=331)
    with use_reference():
        (expected,) = call()
    (whole,) = call()
    torch.testing.assert_close(whole, expected, rtol=1e-5, atol=2e-5)
    assert difference(call.only(slice(64, 65))(), [whole[64:65]]) is None


@pytest.mark.parametrize("format", ["int8", "fp8"])
@pytest.mark.parametrize("block", [ROW, (1, 64)])
def test_empty_outlying_and_infinite_rows_keep_to_themselves(draw, format, block):
    x, weight = draw.normal(5, 576), ops.quantize(draw.normal(48, 576), format, block=block)
    usual = ops.linear(ops.quantize(x, format, block=block), weight, out_dtype=FP32)
    x[1], x[2, 7], x[3, 570] = 0, 1e20, torch.inf
    product = ops.linear(ops.quantize(x, format, block=block), weight, out_dtype=FP32)
    assert difference([product[::4]], [usual[::4]]) is None
    assert not product[1].any()
    outlier = x[2, 7].float() * ops.dequantize(weight, out_dtype=FP32)[:, 7]
    torch.testing.assert_close(product[2], outlier, rtol=1e-3, atol=1e3)
    assert product[3].isnan().all()


@pytest.mark.parametrize("block", [ROW, (1, 32), (0, 0)])
def test_x_and_out_may_have_any_leading_dimensions(draw, block):
    x, weight = (
        draw_operand(draw, "int8", block, 3, 4, 64, zeros=True),
        draw_operand(draw, "int8", ROW, 16, 64),
    )
    expected = torch.stack([ops.linear(x[index], weight) for index in range(3)])
    out = draw.poison(4, 3, 16).transpose(0, 1)
    assert ops.linear(x, weight, out=out) is out
    assert difference([ops.linear(x, weight), out], [expected] * 2) is None
    assert difference([ops.linear(x[1][2], weight)], [expected[1, 2]]) is None


@pytest.mark.parametrize("name", ["int8 rows", "fp8 blocks"])
def test_bad_offsets_leave_other_rows_alone(draw, name):
    call = suites()["scaled_grouped_linear"].call(draw, rows=100, experts=4, n=128, k=128, **SCALINGS[name])
    x, weight, padded = call["x"], call["weight"], draw.poison(120, 128)
    for offsets, owners in (
        ([-9, 70, 20, 1 << 30, 5], {0: slice(0, 70), 2: slice(70, 100)}),
        ([30, 30, 31, 31, 60], {1: slice(30, 31), 3: slice(31, 60)}),
    ):
        expected = padded.fill_(7).clone()
        for expert, rows in owners.items():
            expected[10:110][rows] = ops.linear(x[rows], weight[expert])
        ops.grouped_linear(x, weight, torch.tensor(offsets, device=draw.device).int(), out=padded[10:110])
        assert difference([padded], [expected]) is None


def test_an_expert_may_lie_past_two_billion_elements(draw):
    x, weight = draw_operand(draw, "int8", ROW, 9, 128), draw_operand(draw, "int8", SQUARE, 3, 32, 128)
    storage = torch.empty((1 << 31) + (1 << 16), dtype=torch.int8, device=draw.device)
    apart = storage.as_strided((3, 32, 128), ((1 << 30) + 4096, 128, 1)).copy_(weight.values)
    offsets = torch.tensor([0, 2, 5, 9], device=draw.device)
    got = ops.grouped_linear(x, dataclasses.replace(weight, values=apart), offsets)
    assert difference([got], [ops.grouped_linear(x, weight, offsets)]) is None


def test_what_no_kernel_multiplies_is_refused_by_name():
    draw = Draw("cpu", torch.bfloat16)
    usual, long = (draw_operand(draw, "int8", ROW, 2, depth) for depth in (64, MAX_INT8_DEPTH + 1))
    with pytest.raises(ValueError, match=r"^x must have scales for each row or for all"):
        ops.linear(draw_operand(draw, "int8", SQUARE, 2, 64), usual)
    with pytest.raises(ValueError, match=r"^weight may not have zeros"):
        ops.linear(usual, draw_operand(draw, "int8", ROW, 2, 64, zeros=True))
    with pytest.raises(ValueError, match=r"^x may have 65536 columns"):
        ops.linear(long, long)
    with pytest.raises(TypeError, match=r"^x must be in .*int8.* not in fp8"):
        ops.linear(draw_operand(draw, "fp8", ROW, 2, 64), usual)
