"""The dp4a kernels of Volta and Turing, built for whichever GPU is here."""

from unittest import mock

import pytest
import torch

from truewarp import ops
from truewarp.ops import scaled_gemm
from truewarp.ops.dispatch import use_reference
from truewarp.ops.scaled_gemm import launch
from truewarp.ops.scaled_gemm.cases import SCALINGS
from truewarp.ops.verification.invariance import difference, in_any_batch, in_any_layout
from truewarp.ops.verification.suite import Draw
from truewarp.ops.verification.trials import suites

pytestmark = pytest.mark.gpu

INT8 = [name for name, scaling in SCALINGS.items() if scaling["format"] == "int8"]


@pytest.fixture(autouse=True)
def as_on_volta(monkeypatch):
    device = torch.empty(0, device="cuda").device
    monkeypatch.setattr(launch, "needs_dp4a", lambda device: True)
    monkeypatch.setitem(scaled_gemm._LINEAR._kernels, device, launch.linear)
    monkeypatch.setitem(scaled_gemm._GATED_LINEAR._kernels, device, scaled_gemm._gated_in_parts)
    with mock.patch.object(launch, "scaled_linear_kernel", None):
        yield


def make(operator, scaling, dtype=torch.bfloat16, **sizes):
    return suites()[operator].call(Draw("cuda", dtype), **SCALINGS[scaling], **sizes)


def assert_has_the_references_bits(call):
    with use_reference():
        expected = call()
    assert difference(call(), expected) is None


def assert_all_agree(comparisons):
    assert {varied: fault for varied, *outputs in comparisons if (fault := difference(*outputs))} == {}


@pytest.mark.parametrize("k", [1104, 331])
@pytest.mark.parametrize("scaling", INT8)
def test_every_tile_has_the_references_bits(scaling, k):
    call = make("scaled_linear", scaling, rows=1100, n=2051, k=k, bias=True, fp32_out=True)
    assert_has_the_references_bits(call)
    assert_all_agree(in_any_batch(call))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_views_and_every_dtype(dtype):
    call = make("scaled_linear", "int8 groups with zeros", dtype, rows=37, n=272, k=576, bias=True)
    assert_has_the_references_bits(call)
    assert_all_agree(in_any_layout(call))


@pytest.mark.parametrize(("rows", "experts"), [(1, 3), (200, 130), (300, 40), (900, 20), (5000, 9)])
@pytest.mark.parametrize("scaling", INT8)
def test_experts_have_the_references_bits(scaling, rows, experts):
    sizes = {"rows": rows, "experts": experts, "n": 528, "k": 576}
    assert_has_the_references_bits(make("scaled_grouped_linear", scaling, fp32_out=True, **sizes))


def test_the_largest_sum_does_not_overflow():
    depth, one = scaled_gemm.MAX_INT8_DEPTH, torch.ones(1, 1, device="cuda")
    codes = torch.full((1, depth), -128, dtype=torch.int8, device="cuda")
    x = ops.Quantized("int8", torch.float32, codes, one, zeros=torch.full_like(codes[:, :1], 127))
    assert ops.linear(x, ops.Quantized("int8", torch.float32, codes, one)).item() == 255 * 128 * depth


def test_an_expert_past_two_to_the_31_elements():
    call = make("scaled_grouped_linear", "int8 rows", rows=3, experts=2, n=64, k=64)
    weight, offsets = call["weight"], torch.tensor([0, 1, 3], device="cuda")
    spread = weight.values.new_empty(2**31 + 64 * 64).as_strided((2, 64, 64), (2**31, 64, 1))
    far = ops.Quantized("int8", weight.dtype, spread.copy_(weight.values), weight.scales)
    assert difference(call(weight=far, offsets=offsets), call(offsets=offsets)) is None
