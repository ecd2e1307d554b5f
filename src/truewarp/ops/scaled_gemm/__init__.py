"""Products of activations and weights that are both in int8, or both in FP8."""

import math
from typing import Any

import torch
from torch import Tensor

from truewarp.ops.activation import gated_activation
from truewarp.ops.dispatch import Operator
from truewarp.ops.quantization.formats import PRODUCTS, Product
from truewarp.ops.quantization.quantized import Quantized
from truewarp.ops.scaled_gemm import reference

# 255 * 128 * K must fit in an int32.
MAX_INT8_DEPTH = 1 << 16


@torch.no_grad()
def _gated_in_parts(*arguments: Any) -> None:
    *operands, kind, out = arguments
    product = out.new_empty((len(out), 2 * out.shape[1]))
    _LINEAR.run(*operands, product)
    gated_activation(product, kind=kind, out=out)


# x and its scales have one row for each of `out`. A group of 0 is all of K. With `offsets`, the weight and
# its scales have one matrix for each expert.
_OPERANDS = (
    "Tensor x, Tensor x_scales, Tensor? x_zeros, Tensor weight, Tensor weight_scales, Tensor? bias, "
    "Tensor? offsets, int x_group, int weight_rows, int weight_group"
)
_LINEAR = Operator(
    "scaled_linear",
    inputs=_OPERANDS,
    outputs="Tensor out",
    reference=reference.linear,
    triton="truewarp.ops.scaled_gemm.launch:linear",
    offer="hopper_scaled_linear",
    module="quantized",
    differentiable=False,
)
_GATED_LINEAR = Operator(
    "scaled_gated_linear",
    inputs=f"{_OPERANDS}, str kind",
    outputs="Tensor out",
    reference=reference.gated_linear,
    offer="hopper_scaled_gated_linear",
    parts=_gated_in_parts,
    module="quantized",
    differentiable=False,
)


def _check_layouts(x: Quantized, weight: Quantized) -> None:
    if x.block[0] > 1:
        raise ValueError(f"x must have scales for each row or for all, not for blocks of {x.block[0]} rows")
    if weight.zeros is not None:
        raise ValueError("weight may not have zeros in an 8-bit product; only x may")
    depth = x.values.shape[-1]
    if x.format == "int8" and depth > MAX_INT8_DEPTH and not (x.block[1] or weight.block[1]):
        raise ValueError(f"x may have {MAX_INT8_DEPTH} columns in int8 without groups, not {depth}")


def _by_rows(part: Any, values: Tensor) -> Any:
    """Return `values`, their scales or their zeros as a matrix with a row for each of theirs."""
    if part is None or (values.dim() == 2 and part.shape[0] == values.shape[0]):
        return part
    leading, width = values.shape[:-1], part.shape[-1]
    return part.expand(*leading, width).reshape(math.prod(leading), width)


def operands_of(
    x: Quantized, weight: Quantized, bias: Tensor | None, offsets: Tensor | None
) -> tuple[Any, ...]:
    values = x.values
    return (
        _by_rows(values, values), _by_rows(x.scales, values), _by_rows(x.zeros, values),
        weight.values, weight.scales, bias, offsets,
        x.block[1], weight.block[0] or max(weight.values.shape[-2], 1), weight.block[1],
    )  # fmt: skip


def _multiply(
    x: Quantized, weight: Quantized, bias: Tensor | None, offsets: Tensor | None, kind: str | None,
    out: Tensor, callers_out: bool,
) -> Tensor:  # fmt: skip
    _check_layouts(x, weight)
    operands = operands_of(x, weight, bias, offsets)
    operator, inputs = (_LINEAR, operands) if kind is None else (_GATED_LINEAR, (*operands, kind))
    if out.dim() == 2:
        return operator(inputs, (out,), callers_out=callers_out)[0]
    shape, in_place = (operands[0].shape[0], out.shape[-1]), out.is_contiguous()
    flat = operator(
        inputs, (out.view(shape) if in_place else out.new_empty(shape),), callers_out=callers_out
    )[0]
    if in_place:
        return out if callers_out else flat.view(out.shape)
    return out.copy_(flat.view(out.shape))


PRODUCTS["int8", "int8"] = PRODUCTS["fp8", "fp8"] = Product(
    linear=lambda x, weight, bias, *out: _multiply(x, weight, bias, None, None, *out),
    gated_linear=lambda x, weight, bias, kind, *out: _multiply(x, weight, bias, None, kind, *out),
    grouped_linear=lambda x, weight, offsets, kind, *out: _multiply(x, weight, None, offsets, kind, *out),
)
