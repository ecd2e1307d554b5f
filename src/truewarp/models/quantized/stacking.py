"""Joining matrices, quantised or not, so that one launch multiplies several."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from truewarp.ops import Quantized
from truewarp.ops.quantization.quantized import tensors_of

Weight = Tensor | Quantized


def layout(weight: Weight) -> Hashable:
    """Return what matrices must share to be joined, besides the order of their columns."""
    if isinstance(weight, Tensor):
        return None
    parts = {name: part.dtype for name, part in tensors_of(weight).items() if name != "order"}
    return weight.format, weight.block, *parts.items()


def join_rows(weights: Iterable[Weight]) -> list[Weight]:
    """Return as few matrices as can hold the rows of `weights`, in their order."""
    runs: list[list[Weight]] = []
    for weight in weights:
        if runs and _may_follow(runs[-1][-1], weight):
            runs[-1].append(weight)
        else:
            runs.append([weight])
    return [_join(run, torch.cat) for run in runs]


def stack_experts(weights: Sequence[Weight]) -> tuple[Weight, Tensor | None]:
    """Return [E, N, K] from matrices of one layout, and [E, K] if any has its own order of columns."""
    orders = [getattr(weight, "order", None) for weight in weights]
    stack = _join(weights, torch.stack)
    if all(order is None for order in orders):
        return stack, None
    assert isinstance(stack, Quantized)
    natural = torch.arange(stack.shape[-1], device=stack.device)
    return replace(stack, order=None), torch.stack([natural if o is None else o.long() for o in orders])


def _may_follow(above: Weight, below: Weight) -> bool:
    if layout(above) != layout(below):
        return False
    if isinstance(above, Tensor) or isinstance(below, Tensor):
        return True
    height = above.block[0]
    if height == 0 or len(above) % height:
        return False
    if above.order is None or below.order is None:
        return above.order is below.order
    return torch.equal(above.order, below.order)


def _join(weights: Sequence[Any], join: Callable[[list[Tensor]], Tensor]) -> Weight:
    """The result is always a copy, so nothing keeps a checkpoint's file mapped."""
    first = weights[0]
    if isinstance(first, Tensor):
        return join(list(weights))
    names = tensors_of(first).keys() - {"order"}
    parts: dict[str, Any] = {name: join([getattr(weight, name) for weight in weights]) for name in names}
    return replace(first, **parts)
