"""Root-mean-square normalisation followed by a gate."""

from typing import Any

from torch import Tensor

from truewarp.ops.checks import FLOATS, check_like, check_number, check_tensor, result_like
from truewarp.ops.dispatch import Operator
from truewarp.ops.gating import reference
from truewarp.ops.normalization import check_weight

_GATED_RMS_NORM = Operator(
    "gated_rms_norm",
    inputs="Tensor x, Tensor gate, Tensor weight, float eps",
    outputs="Tensor out",
    reference=reference.gated_rms_norm,
    module="recurrent",
    cpu="reference",
)
_MODULATE = Operator(
    "modulate",
    inputs="Tensor x, Tensor scale, Tensor shift, Tensor gate, float eps",
    outputs="Tensor out",
    reference=reference.modulate,
    module="recurrent",
    cpu="reference",
)


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-6, *, out: Tensor | None = None
) -> Tensor:
    """Return `rms_norm(x, weight, eps) * silu(gate)`, which follows a linear attention.

    `x` and `gate` are [..., heads, dim], and `weight` is [dim] or [heads, dim]. `out` may be `x` or `gate`.
    On a GPU the bits are those of `rms_norm` and then `gated_activation`. A CPU runs the reference, with no
    promise about bits. Gradients are the reference's.
    """
    check_tensor("x", x, ("...", "dim"), FLOATS)
    check_like("gate", gate, x.shape, x)
    check_weight("weight", weight, x)
    inputs = (x, gate, weight, check_number("eps", eps, 0))
    return _GATED_RMS_NORM(inputs, (result_like(out, x),), callers_out=out is not None)[0]


def _for_each_row(name: str, value: Any, x: Tensor) -> Tensor:
    check_like(name, value, ("...", x.shape[-1]), x)
    if value.shape == x.shape:
        return value
    # With torch's rule for fewer dimensions, [samples, width] would line up with the tokens.
    if value.dim() != x.dim() or any(
        size != 1 and size != full for size, full in zip(value.shape, x.shape, strict=True)
    ):
        raise ValueError(
            f"{name} must have the shape of x, {list(x.shape)}, or 1 in place of any leading size, "
            f"not {list(value.shape)}"
        )
    return value.expand(x.shape)


def modulate(
    x: Tensor, scale: Tensor, shift: Tensor, gate: Tensor, eps: float = 1e-6, *, out: Tensor | None = None
) -> Tensor:
    """Return `x + sigmoid(gate) * (rms_norm(x) * (1 + scale) + shift)`, for diffusion transformers.

    The norm is over the last dimension and has no weight. For an `x` of [samples, tokens, width], each of
    `scale`, `shift` and `gate` has that shape or [samples, 1, width]: any leading size may be 1. `out` may
    be `x`. The arithmetic is fp32, rounded once. A CPU runs the reference, with no promise about bits.
    Gradients are the reference's.
    """
    check_tensor("x", x, ("...", "width"), FLOATS)
    inputs = (
        x,
        _for_each_row("scale", scale, x),
        _for_each_row("shift", shift, x),
        _for_each_row("gate", gate, x),
        check_number("eps", eps, 0),
    )
    return _MODULATE(inputs, (result_like(out, x),), callers_out=out is not None)[0]
