"""Activation functions."""

import math

from torch import Tensor

from truewarp.ops.activation import backward, reference
from truewarp.ops.checks import FLOATS, check_number, check_tensor, result, result_like
from truewarp.ops.dispatch import Backward, Operator

_ACTIVATION = Operator(
    "activation",
    inputs="Tensor x, str kind, bool gated, float limit",
    outputs="Tensor out",
    reference=reference.activation,
    backward=Backward(backward.activation),
)
_GELU_KINDS = {"none": "gelu", "tanh": "gelu_tanh"}


def check_gated(x: Tensor, kind: str, limit: float | None) -> float:
    """Check the arguments of a gated activation, and return the limit that applies."""
    check_tensor("x", x, ("...", "2 * width"), FLOATS)
    if x.shape[-1] % 2:
        raise ValueError(f"x must have an even width, half gate and half up, not {x.shape[-1]}")
    if not isinstance(kind, str) or kind not in reference.FUNCTIONS:
        raise ValueError(f"kind must be one of {', '.join(reference.FUNCTIONS)}, not {kind!r}")
    default_limit = 7.0 if kind == "clamped_swiglu" else math.inf
    return default_limit if limit is None else check_number("limit", limit, 0)


def gated_activation(
    x: Tensor, *, kind: str = "silu", limit: float | None = None, out: Tensor | None = None
) -> Tensor:
    """Return `act(gate) * up`, [..., width], from an `x` of [..., 2 * width] that holds the gate first.

    `kind` is silu, gelu, gelu_tanh, or clamped_swiglu, which is gpt-oss's
    `gate * sigmoid(1.702 * gate) * (up + 1)`. `limit` first caps `gate` from above and `up` on both
    sides; it is 7 by default for clamped_swiglu and off for the others. The arithmetic is fp32,
    rounded once.
    """
    limit = check_gated(x, kind, limit)
    product = result(out, (*x.shape[:-1], x.shape[-1] // 2), x.dtype, x.device, apart_from=(x,))
    return _ACTIVATION((x, kind, True, limit), (product,), callers_out=out is not None)[0]


def gated_gradient(x: Tensor, kind: str, upstream: Tensor) -> Tensor:
    """Return the gradient of the `x` of a `gated_activation` without a limit, for operators that fuse one."""
    return _ACTIVATION.gradients(x, kind, True, math.inf, [], [upstream], [0])[0]


def gelu(x: Tensor, *, approximate: str = "none", out: Tensor | None = None) -> Tensor:
    """Return the GELU of `x`: exact, or with `approximate="tanh"` as torch defines it. `out` may be `x`."""
    check_tensor("x", x, ("...", "width"), FLOATS)
    if not isinstance(approximate, str) or approximate not in _GELU_KINDS:
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    inputs = (x, _GELU_KINDS[approximate], False, math.inf)
    return _ACTIVATION(inputs, (result_like(out, x),), callers_out=out is not None)[0]
