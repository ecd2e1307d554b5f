"""The activations' gradients on a GPU."""

from collections.abc import Sequence, Set

from torch import Tensor

from truewarp.ops import native
from truewarp.ops.dispatch import Gradients


def activation(
    x: Tensor, kind: str, gated: bool, limit: float, upstream: Sequence[Tensor], wanted: Set[str]
) -> Gradients:
    gradient = x.new_empty(x.shape)
    native.kernel("activation_backward", x.device)(x, upstream[0], kind, gated, limit, gradient)
    return {"x": gradient}
