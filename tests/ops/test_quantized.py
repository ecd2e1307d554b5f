"""The `Quantized` type, and what it and `quantize` refuse."""

import dataclasses

import pytest
import torch

from truewarp import ops
from truewarp.ops.verification.suite import Draw

X = Draw("cpu", torch.bfloat16).normal(2, 260, 96)


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("int3", {}, "format must be one of .*int8"),
        ("Q4_K", {}, "format .* Q4_K can only be read"),
        ("uint4", {"hadamard": True}, "hadamard is only for"),
        ("int8", {"block": (1, 16)}, "block must be"),
        ("int8", {"block": 128}, "block must be"),
        ("int8", {"block": (1.0, 32.0)}, "block must be"),
        ("nvfp4", {"block": (1, 32)}, r"block must be \(1, 16\) in nvfp4"),
        ("fp8", {"zeros": True}, "zeros are only for int8"),
        ("int8", {"zeros": torch.zeros((), dtype=torch.int8)}, "zeros can only be a tensor when"),
        ("int8", {"zeros": True, "scale": 1.0}, "zeros must be a tensor"),
        ("int8", {"hadamard": 32}, "hadamard must be True or False"),
        ("int8", {"scale": 0.0}, "scale must be finite and at least"),
        ("int8", {"scale": torch.ones(3)}, r"scale must have shape \[2\]"),
        ("int8", {"scale": torch.ones(2).half()}, "scale must have dtype"),
        ("int8", {"scale": 1.0, "block": (1, 32)}, r"block must be \(0, 0\) when a scale"),
        ("int8", {"scale": 1.0, "power_of_two": True}, "power_of_two is for"),
        ("mxfp4", {"scale": 1.0}, "scale cannot be given"),
        ("int8", {"counts": torch.ones(260).int()}, r"counts must have shape \[2\]"),
        ("int8", {"counts": torch.ones(2)}, "counts must have dtype"),
        ("int8", {"out": ops.quantize(X, "fp8")}, "out must have format int8"),
        ("int8", {"out": ops.quantize(X, "int8", block=(1, 32))}, "out must have block"),
        ("int8", {"out": ops.quantize(X, "int8", hadamard=True)}, "out must have hadamard"),
    ],
)
def test_a_wrong_option_is_named(format, options, message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        ops.quantize(X, format, **options)


@pytest.mark.parametrize(
    ("width", "format", "hadamard", "message"),
    [
        (24, "nvfp4", False, "16 columns in nvfp4"),
        (48, "mxfp4", False, "32 columns in mxfp4"),
        (48, "fp8", True, "32 columns with hadamard"),
        (0, "int8", False, "at least one column"),
    ],
)
def test_a_width_that_the_format_cannot_hold_is_named(width, format, hadamard, message):
    with pytest.raises(ValueError, match=f"^x must have .*{message}"):
        ops.quantize(X[..., :width], format, hadamard=hadamard)


@pytest.mark.parametrize("block", [(0, 0), (128, 128)])
def test_no_fused_form_finds_a_scale_across_rows(block):
    with pytest.raises(ValueError, match=r"^block must lie within a row"):
        ops.rms_norm_quantize(X, X[0, 0], "fp8", block=block)
    with pytest.raises(ValueError, match=r"^block must lie within a row"):
        ops.gated_activation_quantize(X, "fp8", block=block)


def test_a_misspelt_option_of_a_fused_form_is_named():
    with pytest.raises(TypeError, match=r"^group is no option of quantize, which has block"):
        ops.gated_activation_quantize(X, "fp8", group=32)


def test_dequantize_fills_an_fp32_out_as_linear_does():
    stack = ops.quantize(X, "int8")
    unrounded = ops.dequantize(stack, out_dtype=torch.float32)
    assert torch.equal(ops.dequantize(stack, out=torch.empty(X.shape)), unrounded)


def test_only_the_device_can_change():
    with pytest.raises(TypeError, match="can only change its device"):
        ops.quantize(X, "int8").to(torch.float16)


def test_a_gradient_is_not_dropped_unnoticed():
    weight = X[0, 0].clone().requires_grad_()
    with pytest.raises(ValueError, match=r"^weight requires grad"):
        ops.rms_norm_quantize(X, weight, "fp8")
    with torch.no_grad():
        assert ops.rms_norm_quantize(X, weight, "fp8").shape == X.shape


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        ("int8", {"format": "fp8"}, "values must have dtype"),
        ("int8", {"dtype": torch.int8}, "dtype must be"),
        ("int8", {"block": (1, 32)}, r"scales must have shape \[2, 260, 3\]"),
        ("int8", {"scales": None}, "scales must be a tensor"),
        ("int8", {"scales": torch.ones(2, 260, 1, device="meta")}, "scales must be on cpu"),
        ("int8", {"zeros": torch.ones(2, 260, 1)}, "zeros must have dtype"),
        ("int8", {"order": torch.arange(96)}, "order must be None"),
        ("int8", {"hadamard": "no"}, "hadamard must be True or False"),
        ("int8", {"scales": torch.ones(2, 260, 1, requires_grad=True)}, "scales requires grad"),
        ("fp8", {"zeros": torch.ones(2, 260, 1)}, "zeros must be None"),
        ("nvfp4", {"global_scales": None}, "global_scales must be a tensor"),
        ("mxfp4", {"global_scales": torch.ones(2, 260, 1)}, "global_scales must be None"),
    ],
)
def test_parts_that_do_not_fit_are_named(format, changes, message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        dataclasses.replace(ops.quantize(X, format), **changes)


@pytest.mark.parametrize(
    ("format", "block"), [("int8", (1, 32)), ("fp8", (0, 0)), ("nvfp4", None), ("uint4", (1, 32))]
)
@pytest.mark.parametrize("index", [1, torch.tensor(1), slice(1, None), torch.tensor([1, 0, 1])], ids=str)
def test_indexing_selects_matrices_and_rows(format, block, index):
    stack = ops.quantize(X, format, block=block)
    for whole in (stack, stack[1]):
        assert torch.equal(ops.dequantize(whole[index]), ops.dequantize(whole)[index])


def test_no_index_parts_codes_from_their_scales():
    squares, rotated = ops.quantize(X, "fp8", block=(128, 128)), ops.quantize(X[0], "int8", hadamard=True)
    for whole, index in (
        (squares, (slice(None), slice(2, 130))),
        (rotated, (..., slice(0, 64, 2))),
        (rotated[0], slice(0, 64, 2)),
    ):
        with pytest.raises(IndexError, match="may select matrices or rows"):
            whole[index]
    stack = ops.quantize(X, "nvfp4")
    assert torch.equal(ops.dequantize(stack[:, 2:130]), ops.dequantize(stack)[:, 2:130])


def test_squares_are_cut_only_between_them():
    matrix = ops.quantize(X[0], "fp8", block=(128, 128))
    assert torch.equal(ops.dequantize(matrix[128:258]), ops.dequantize(matrix)[128:258])
    for index in (slice(64, None), slice(None, None, 2), 3):
        with pytest.raises(ValueError, match="can only be sliced from a multiple of 128"):
            matrix[index]
