"""Root-mean-square normalisation."""

from typing import Any, overload

from torch import Tensor, empty_like

from truewarp.ops.checks import FLOATS, check_like, check_number, check_pair, check_tensor, result_like
from truewarp.ops.dispatch import Backward, Operator, is_plain_call
from truewarp.ops.normalization import backward, reference

Pair = tuple[Tensor, Tensor]

_RMS_NORM = Operator(
    "rms_norm",
    inputs="Tensor x, Tensor weight, Tensor? second, Tensor? second_weight, float eps, float weight_offset",
    outputs="Tensor out, Tensor? second_out",
    reference=reference.rms_norm,
    attempt="try_rms_norm",
    backward=Backward(backward.rms_norm),
)
_ADD_RMS_NORM = Operator(
    "add_rms_norm",
    inputs="Tensor x, Tensor residual, Tensor weight, float eps, float weight_offset",
    outputs="Tensor out, Tensor total",
    reference=reference.add_rms_norm,
    backward=Backward(backward.add_rms_norm, saves=backward.save_total),
)


def check_weight(name: str, weight: Any, x: Tensor) -> None:
    per_head = x.dim() > 2 and isinstance(weight, Tensor) and weight.dim() == 2
    check_like(name, weight, x.shape[-2:] if per_head else x.shape[-1:], x)


def check_settings(eps: float, weight_offset: float) -> tuple[float, float]:
    return check_number("eps", eps, 0), check_number("weight_offset", weight_offset)


@overload
def rms_norm(
    x: Tensor, weight: Tensor, eps: float = ..., *, weight_offset: float = ..., out: Tensor | None = ...
) -> Tensor: ...
@overload
def rms_norm(
    x: Pair, weight: Pair, eps: float = ..., *, weight_offset: float = ..., out: Pair | None = ...
) -> Pair: ...
def rms_norm(x: Any, weight: Any, eps: float = 1e-6, *, weight_offset: float = 0.0, out: Any = None) -> Any:
    """Return `(weight_offset + weight) * x / sqrt(mean(x²) + eps)` over the last dimension.

    The arithmetic is fp32, rounded once. `weight` is [width], or [heads, width] to give each head of
    an `x` of [..., heads, width] its own. Pairs for `x`, `weight` and `out` normalise two tensors, such
    as queries and keys, in one launch. `out` may be `x`.
    """
    if out is None and type(eps) is type(weight_offset) is float and is_plain_call(x, weight):
        try:
            attempt = _RMS_NORM.attempts[x.device]
            if attempt(x, weight, eps, weight_offset, plain := empty_like(x)):
                return plain
        except (KeyError, RuntimeError, BufferError):
            pass  # A first call, or a tensor that cannot cross to C++. Any real error comes again below.
    paired = isinstance(x, (tuple, list))
    second: Any
    x, second = check_pair("x", x) if paired else (x, None)
    weight, second_weight = check_pair("weight", weight) if paired else (weight, None)
    first_out, second_out = check_pair("out", out) if paired else (out, None)
    check_tensor("x", x, ("...", "width"), FLOATS)
    check_weight("weight", weight, x)
    if paired:
        check_like("x[1]", second, ("...", "width"), x)
        check_weight("weight", second_weight, second)
        first_out = result_like(first_out, x, apart_from=(second,))
        second_out = result_like(second_out, second, apart_from=(x, first_out))
    else:
        first_out = result_like(first_out, x)
    inputs = (x, weight, second, second_weight, *check_settings(eps, weight_offset))
    normed = _RMS_NORM(inputs, (first_out, second_out), callers_out=out is not None)
    return normed if paired else normed[0]


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    out: Pair | None = None,
) -> Pair:
    """Return `rms_norm(x + residual)` and `x + residual`, with the bits of the two separate steps.

    `out` may be `(x, residual)`.
    """
    check_tensor("x", x, ("...", "width"), FLOATS)
    check_like("residual", residual, x.shape, x)
    check_weight("weight", weight, x)
    normed, total = check_pair("out", out)
    normed = result_like(normed, x)
    total = result_like(total, x, apart_from=(normed,))
    inputs = (x, residual, weight, *check_settings(eps, weight_offset))
    return _ADD_RMS_NORM(inputs, (normed, total), callers_out=out is not None)
