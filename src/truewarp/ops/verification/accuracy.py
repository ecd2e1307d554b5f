"""An operator's error against float64, beside plain PyTorch's in the same dtype."""

import math
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from truewarp.ops.dispatch import Operator, use_reference
from truewarp.ops.quantization import Quantized, dequantize
from truewarp.ops.verification.suite import Call, Outputs, poisoned_allocations
from truewarp.ops.verification.views import map_tensors

# How many times plain PyTorch's error an operator may have.
ALLOWANCE = 2.0


def _in_float64(values: Sequence[Any]) -> Any:
    return map_tensors(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, (*values,))


def _reference_in_float64(operator: Operator, inputs: Sequence[Any], outputs: Sequence[Any], **_: Any) -> Any:
    values = operator.reference(*_in_float64(inputs))
    return values if isinstance(values, tuple) else (values,)


def exact(call: Call) -> Outputs:
    """Return the reference's outputs in float64."""
    if call.suite.reference:
        return call.map(lambda tensor: _in_float64([tensor])[0]).invoke(call.suite.reference)
    # The public functions refuse float64, so the inputs are widened after their checks.
    # `use_reference` closes the shortcuts, which would go past `__call__` to a kernel.
    if call.suite.writes:
        with use_reference(), mock.patch.object(Operator, "__call__", autospec=True) as dispatched:
            call.suite.function(**call.arguments)
        operator, inputs, outputs = dispatched.call_args.args
        outputs = _in_float64(outputs)
        operator.reference(*_in_float64(inputs), *outputs)
        return tuple(output for output in outputs if output is not None)
    with use_reference(), mock.patch.object(Operator, "__call__", _reference_in_float64):
        return call.invoke()


def _decoding(function: Callable[..., Any]) -> Callable[..., Any]:
    """A `Quantized` result is judged by the tensor that it stands for."""

    def decode(returned: Any) -> Any:
        if isinstance(returned, tuple):
            return tuple(map(decode, returned))
        return dequantize(returned, out_dtype=torch.float32) if isinstance(returned, Quantized) else returned

    return lambda **arguments: decode(function(**arguments))


def found(call: Call) -> Outputs:
    """Return the kernel's outputs, in which whatever it failed to write is NaN."""
    fresh = call.fresh()
    with poisoned_allocations():
        return fresh.invoke(_decoding(call.suite.function))


def plain(call: Call) -> Outputs:
    """Return plain PyTorch's outputs in the call's own dtype."""
    with use_reference():
        return call.fresh().invoke(_decoding(call.suite.plain or call.suite.function))


def _ulp(values: Tensor, dtype: torch.dtype) -> Tensor:
    limits = torch.finfo(dtype)
    return values.abs().clamp(min=limits.tiny).log2().floor().exp2() * limits.eps


def _first(wrong: Tensor, got: Tensor, truth: Tensor) -> str:
    index = tuple(int(axis) for axis in torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape))
    count = f"{int(wrong.sum()):,} of {wrong.numel():,}"
    return f"{count}; at {list(index)} it is {got[index].item():.9g}, not {truth[index].item():.9g}"


def judge(got: Tensor, baseline: Tensor, truth: Tensor) -> tuple[float, str | None]:
    """Return the RMS error of `got` over that of `baseline`, and what is wrong with `got` if anything.

    No element may be further from `truth` than ALLOWANCE times the baseline's worst plus its own ulp,
    and the RMS error may be ALLOWANCE times the baseline's. Integers, infinities and NaNs must match.
    """
    if got.shape != baseline.shape or got.dtype != baseline.dtype:
        return math.inf, f"is {got.dtype} {list(got.shape)}, not {baseline.dtype} {list(baseline.shape)}"
    if not got.is_floating_point():
        wrong = got != truth
        return (math.inf, f"has wrong values: {_first(wrong, got, truth)}") if wrong.any() else (0.0, None)

    truth = truth.double()
    finite = truth.isfinite()
    wrong = torch.where(finite, ~got.isfinite(), (got != truth) & ~(got.isnan() & truth.isnan()))
    if wrong.any():
        return math.inf, f"has misplaced infinities or NaNs: {_first(wrong, got, truth)}"
    error, usual = ((values.double() - truth).abs().where(finite, 0) for values in (got, baseline))
    if not usual.isfinite().all():
        return math.inf, "cannot be judged, because plain PyTorch's is not finite"
    if not error.any():
        return 0.0, None

    ratio = (error.norm() / usual.norm()).item()
    wrong = error > ALLOWANCE * usual.max() + _ulp(truth, got.dtype)
    if wrong.any():
        worst = f"errors up to {error.max():.3g}, where PyTorch's reach {usual.max():.3g}"
        return ratio, f"has {worst}: {_first(wrong, got, truth)}"
    return ratio, f"has {ratio:.2f} times PyTorch's RMS error" if ratio > ALLOWANCE else None
