"""The 8-bit product, rounding for rounding.

A span's sum is exact in float64, in either format and in any order, so these bits depend on no batch. They
are those of every int8 kernel. Tensor cores sum FP8 less exactly.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truewarp.ops.activation.reference import activation
from truewarp.ops.grouped_gemm.groups import spans

# FP8 sums leave the tensor cores' narrow accumulator at least this often.
LONGEST_FP8_SPAN = 128
# The rows of a weight that are widened at a time.
_SLICE = 1024


def span_of(x: Tensor, x_group: int, weight_group: int) -> int:
    """Return how many products are summed before a scale is applied, or 0 for all of them."""
    groups = [group for group in (x_group, weight_group) if group]
    return min(groups, default=LONGEST_FP8_SPAN if x.is_floating_point() else 0)


def exact_sums(x: Tensor, zeros: Tensor | None, weight: Tensor) -> Tensor:
    centred = x.double() if zeros is None else x.double() - zeros
    return torch.cat([centred @ rows.double().T for rows in weight.split(_SLICE)], dim=1)


def _one_matrix(
    x: Tensor, x_scales: Tensor, x_zeros: Tensor | None, weight: Tensor, weight_scales: Tensor,
    x_group: int, weight_rows: int, weight_group: int, sum_span: Callable[..., Tensor],
) -> Tensor:  # fmt: skip
    (columns, depth), dtype = weight.shape, x_scales.dtype
    weight_scales = weight_scales[torch.arange(columns, device=x.device) // weight_rows].T
    span = span_of(x, x_group, weight_group) or depth
    total = x_scales.new_zeros((len(x), columns))
    for start in range(0, depth, span):
        group, within = start // x_group if x_group else 0, slice(start, start + span)
        zeros = None if x_zeros is None else x_zeros[:, group, None]
        sums = sum_span(x[:, within], zeros, weight[:, within]).to(dtype)
        scale = x_scales[:, group, None] if x_group else x_scales.new_ones(())
        if weight_group:
            scale = scale * weight_scales[start // weight_group]
        # A fused multiply-add: the product of two fp32 numbers is exact in float64.
        total = torch.addcmul(total.double(), sums.double(), scale.double()).to(dtype)
    if not x_group:
        total *= x_scales
    if not weight_group:
        total *= weight_scales
    return total


def linear(
    x: Tensor, x_scales: Tensor, x_zeros: Tensor | None, weight: Tensor, weight_scales: Tensor,
    bias: Tensor | None, offsets: Tensor | None, x_group: int, weight_rows: int, weight_group: int,
    *, sum_span: Callable[..., Tensor] = exact_sums,
) -> Tensor:  # fmt: skip
    settings = (x_group, weight_rows, weight_group, sum_span)
    if offsets is None:
        total = _one_matrix(x, x_scales, x_zeros, weight, weight_scales, *settings)
    else:
        total = x_scales.new_zeros((len(x), weight.shape[1]))
        for expert, rows in spans(offsets, len(x)):
            zeros = None if x_zeros is None else x_zeros[rows]
            total[rows] = _one_matrix(
                x[rows], x_scales[rows], zeros, weight[expert], weight_scales[expert], *settings
            )
    return total + (0.0 if bias is None else bias)


def gated_linear(*arguments: Any) -> Tensor:
    *operands, kind = arguments
    return activation(linear(*operands), kind, True, math.inf)
