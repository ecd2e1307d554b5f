"""The norms' gradients on a GPU."""

from collections.abc import Sequence, Set
from typing import Any

import torch
from torch import Tensor

from truewarp.ops import native
from truewarp.ops.dispatch import Gradients, zeros_view

# Each block sums the weight's gradient over its own rows. Their number follows from the shapes alone.
_ELEMENTS_PER_BLOCK = 2**14
_MAX_BLOCKS = 256  # About as many as Hopper runs at once.


def _differentiate(
    x: Tensor,
    weight: Tensor,
    upstream: Tensor | None,
    added: Tensor | None,
    eps: float,
    weight_offset: float,
    weight_wanted: bool,
) -> tuple[Tensor, Tensor | None]:
    """Return the gradient of `x` plus `added`, and that of `weight`."""
    gradient = x.new_empty(x.shape)
    if not x.numel():
        return gradient, torch.zeros_like(weight)
    heads, rows = weight.numel() // x.shape[-1], x.numel() // weight.numel()
    blocks = min(x.numel() // _ELEMENTS_PER_BLOCK, _MAX_BLOCKS)
    partials = x.new_empty((max(1, min(blocks // heads, rows)), *weight.shape), dtype=torch.float32)
    upstream = zeros_view(x) if upstream is None else upstream
    kernel = native.kernel("rms_norm_backward", x.device)
    kernel(x, weight, upstream, added, eps, weight_offset, gradient, partials)
    return gradient, partials.sum(0).to(weight.dtype) if weight_wanted else None


def rms_norm(
    x: Tensor,
    weight: Tensor,
    second: Tensor | None,
    second_weight: Tensor,
    eps: float,
    weight_offset: float,
    upstream: Sequence[Tensor | None],
    wanted: Set[str],
) -> Gradients:
    found: dict[str, Tensor | None] = {}
    if wanted & {"x", "weight"}:
        found["x"], found["weight"] = _differentiate(
            x, weight, upstream[0], None, eps, weight_offset, "weight" in wanted
        )
    if second is not None and wanted & {"second", "second_weight"}:
        found["second"], found["second_weight"] = _differentiate(
            second, second_weight, upstream[1], None, eps, weight_offset, "second_weight" in wanted
        )
    return found


def save_total(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, weight_offset: float, out: Tensor, total: Tensor
) -> Sequence[Any]:
    """Only the sum matters, so one tensor is kept in place of two."""
    return total, zeros_view(residual), weight, eps, weight_offset


def add_rms_norm(
    total: Tensor,
    zeros: Tensor,
    weight: Tensor,
    eps: float,
    weight_offset: float,
    upstream: Sequence[Tensor | None],
    wanted: Set[str],
) -> Gradients:
    of_total, of_weight = _differentiate(
        total, weight, upstream[0], upstream[1], eps, weight_offset, "weight" in wanted
    )
    return {"x": of_total, "residual": of_total, "weight": of_weight}
