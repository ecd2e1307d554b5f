"""The grouped product's gradients. Each element is summed by one program, so they repeat exactly."""

import importlib
from collections.abc import Sequence, Set

import torch
from torch import Tensor

from truewarp.ops import grouped_gemm
from truewarp.ops.activation import gated_gradient
from truewarp.ops.dispatch import Gradients


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    gate: str | None,
    fp32_out: bool,
    upstream: Sequence[Tensor],
    wanted: Set[str],
) -> Gradients:
    products = importlib.import_module(f"{__package__}.{'launch' if x.is_cuda else 'cpu'}")
    # To use the tensor cores, an fp32 output's gradient is rounded first, as in `linear`.
    factor = upstream[0].to(x.dtype) if x.is_cuda else upstream[0]
    if gate is not None:
        # As in `gated_linear`, the product is computed again rather than saved.
        factor = gated_gradient(grouped_gemm.grouped_linear(x, weight, offsets), gate, factor)
    found = {}
    with torch.cuda.device_of(x):
        if "x" in wanted:
            # No kernel writes the rows that no expert owns.
            found["x"] = x.new_zeros(x.shape)
            products.input_gradient(factor, weight, offsets, found["x"])
        if "weight" in wanted:
            found["weight"] = weight.new_empty(weight.shape)
            products.weight_gradient(factor, x, offsets, found["weight"])
    return found
