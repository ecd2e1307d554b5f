"""The sparse product. Its sums are exact in float64, in any order, so these bits depend on no batch.

Tensor cores sum FP8 less exactly.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from truewarp.ops.scaled_gemm.reference import exact_sums
from truewarp.ops.sparse_gemm.packing import unpack

# The rows of a weight that are expanded at a time.
SLICE = 512


def dequantize(values: Tensor, scales: Tensor) -> Tensor:
    return unpack(values).to(scales.dtype) * scales


def linear(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None,
    *, sum_rows: Callable[..., Tensor] = exact_sums,
) -> Tensor:  # fmt: skip
    sums = [sum_rows(x, None, unpack(rows)).to(x_scales.dtype) for rows in weight.split(SLICE)]
    return torch.cat(sums, dim=1) * x_scales * weight_scales.T + (0.0 if bias is None else bias)
