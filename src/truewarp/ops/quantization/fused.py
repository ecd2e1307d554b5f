"""Operators that quantise their result before it reaches memory.

A GPU takes one launch for aligned 16-bit rows of up to 16,384 columns, in multiples of 16. Anything else runs
as the two operators, which gives the same bits.
"""

from typing import Any, Unpack, overload

from torch import Tensor

from truewarp.ops.activation import check_gated, gated_activation
from truewarp.ops.checks import (
    FLOATS,
    check_like,
    check_pair,
    check_tensor,
    refuse_gradients,
    result_like,
)
from truewarp.ops.dispatch import Operator
from truewarp.ops.normalization import add_rms_norm, check_settings, rms_norm
from truewarp.ops.quantization import reference
from truewarp.ops.quantization.conversion import QUANTIZE
from truewarp.ops.quantization.quantized import Quantized
from truewarp.ops.quantization.recipe import INPUTS, OUTPUTS, Options, Recipe, check_recipe, result_for

_OPTIONS = tuple(Options.__annotations__)


def _norm_in_parts(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float, *rest: Any
) -> None:
    *recipe_and_outputs, total = rest
    if residual is None:
        normed = rms_norm(x.detach(), weight.detach(), eps, weight_offset=offset)
    else:
        normed, found = add_rms_norm(
            x.detach(), residual.detach(), weight.detach(), eps, weight_offset=offset
        )
        total.copy_(found)
    QUANTIZE.run(normed, *recipe_and_outputs)


def _activation_in_parts(x: Tensor, kind: str, limit: float, *recipe_and_outputs: Any) -> None:
    gated = gated_activation(x.detach(), kind=kind, limit=None if limit == float("inf") else limit)
    QUANTIZE.run(gated, *recipe_and_outputs)


_RMS_NORM_QUANTIZE = Operator(
    "rms_norm_quantize",
    inputs=f"Tensor x, Tensor? residual, Tensor weight, float eps, float weight_offset, {INPUTS}",
    outputs=f"{OUTPUTS}, Tensor? total",
    reference=reference.rms_norm_quantize,
    module="quantized",
    offer="try_rms_norm_quantize",
    parts=_norm_in_parts,
    differentiable=False,
)
_GATED_ACTIVATION_QUANTIZE = Operator(
    "gated_activation_quantize",
    inputs=f"Tensor x, str kind, float limit, {INPUTS}",
    outputs=OUTPUTS,
    reference=reference.gated_activation_quantize,
    module="quantized",
    offer="try_gated_activation_quantize",
    parts=_activation_in_parts,
    differentiable=False,
)


def _check_fused(x: Tensor, width: int, format: str, options: Options) -> Recipe:
    for name in options:
        if name not in _OPTIONS:
            raise TypeError(f"{name} is no option of quantize, which has {', '.join(_OPTIONS)}")
    recipe = check_recipe(x, width, format, **options)
    if recipe.couples_rows:
        raise ValueError(f"block must lie within a row unless a scale is given, not be {options['block']}")
    return recipe


@overload
def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    format: str,
    eps: float = ...,
    *,
    residual: None = ...,
    weight_offset: float = ...,
    out: Quantized | None = ...,
    **options: Unpack[Options],
) -> Quantized: ...
@overload
def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    format: str,
    eps: float = ...,
    *,
    residual: Tensor,
    weight_offset: float = ...,
    out: tuple[Quantized, Tensor] | None = ...,
    **options: Unpack[Options],
) -> tuple[Quantized, Tensor]: ...
def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    format: str,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    out: Any = None,
    **options: Unpack[Options],
) -> Any:
    """Return `quantize(rms_norm(x, weight, eps), format, **options)`, bit for bit. `weight` is [width].

    With a `residual`, it is `x + residual` that is normalised, and that sum is returned second. `out` is
    then a pair, whose second may be `residual`. No scale is found across rows.
    """
    check_tensor("x", x, ("...", "width"), FLOATS)
    check_like("weight", weight, x.shape[-1:], x)
    refuse_gradients(x=x, weight=weight, residual=residual)
    recipe = _check_fused(x, x.shape[-1], format, options)
    normed, total = (out, None) if residual is None else check_pair("out", out)
    if residual is not None:
        check_like("residual", residual, x.shape, x)
        total = result_like(total, x)
    inputs = (x, residual, weight, *check_settings(eps, weight_offset), *recipe)
    quantized, outputs = result_for(recipe, x, x.shape[-1], normed)
    _RMS_NORM_QUANTIZE(inputs, (*outputs, total), callers_out=out is not None)
    return quantized if residual is None else (quantized, total)


def gated_activation_quantize(
    x: Tensor,
    format: str,
    *,
    kind: str = "silu",
    limit: float | None = None,
    out: Quantized | None = None,
    **options: Unpack[Options],
) -> Quantized:
    """Return `quantize(gated_activation(x, kind=kind, limit=limit), format, **options)`, bit for bit.

    No scale is found across rows.
    """
    limit = check_gated(x, kind, limit)
    refuse_gradients(x=x)
    recipe = _check_fused(x, x.shape[-1] // 2, format, options)
    quantized, outputs = result_for(recipe, x, x.shape[-1] // 2, out)
    _GATED_ACTIVATION_QUANTIZE((x, kind, limit, *recipe), outputs, callers_out=out is not None)
    return quantized
