"""A rotation's gradient on a GPU: the upstream one, turned back by the same angle."""

from collections.abc import Sequence, Set
from typing import Any

from torch import Tensor

from truewarp.ops import native
from truewarp.ops.dispatch import Gradients, zeros_view


def save_angles(
    q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool, *outputs: Tensor
) -> Sequence[Any]:
    """Only a table that is being learnt needs the values of `q` and `k`."""
    if not cos_sin.requires_grad:
        q, k = zeros_view(q), zeros_view(k)
    return q, k, positions, cos_sin, interleaved


def rope(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    interleaved: bool,
    upstream: Sequence[Tensor | None],
    wanted: Set[str],
) -> Gradients | None:
    if "cos_sin" in wanted:
        return None
    given = [
        zeros_view(x) if gradient is None else gradient for x, gradient in zip((q, k), upstream, strict=True)
    ]
    found = {"q": q.new_empty(q.shape), "k": k.new_empty(k.shape)}
    native.kernel("rope_backward", q.device)(*given, positions, cos_sin, interleaved, *found.values())
    return found
