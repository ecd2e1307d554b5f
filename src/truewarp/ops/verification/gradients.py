"""An operator's gradients against float64 autograd, beside plain PyTorch's in the same dtype."""

import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from truewarp.ops.dispatch import Operator, use_reference
from truewarp.ops.verification import accuracy
from truewarp.ops.verification.invariance import difference
from truewarp.ops.verification.suite import Call, Draw, Outputs, poisoned_allocations
from truewarp.ops.verification.views import LAYOUTS, map_tensors

# Arguments that are fp32 in any call, and are not learnt.
_SETTINGS = ("cos_sin", "temperature")
# Errors cannot be compared on a handful of values, so a smaller gradient is drawn several times.
_LEAST_VALUES = 256


def on_leaves(call: Call) -> tuple[Call, list[str], list[Tensor]]:
    """Return the call on fresh leaves of autograd, their arguments' names, and the leaves."""
    names: list[str] = []
    leaves: list[Tensor] = []

    def vary(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        leaves.append(tensor.detach().requires_grad_())
        return leaves[-1]

    varied = {}
    for name, value in call.arguments.items():
        varied[name] = value if name in _SETTINGS else map_tensors(vary, value)
        names += [name] * (len(leaves) - len(names))
    return call.replace(**varied), names, leaves


def floats_of(outputs: Outputs) -> Outputs:
    """Return the outputs that have gradients, which indices do not."""
    return tuple(output for output in outputs if output.is_floating_point())


def _pull_back(outputs: Outputs, leaves: list[Tensor], upstream: Outputs) -> Outputs:
    """`upstream` and the results have a first dimension that counts the draws."""
    found = [
        torch.autograd.grad(floats_of(outputs), leaves, draw, retain_graph=True, materialize_grads=True)
        for draw in zip(*upstream, strict=True)
    ]
    return tuple(torch.stack(draws) for draws in zip(*found, strict=True))


def _of_kernels(call: Call, upstream: Outputs) -> Outputs:
    call, _, leaves = on_leaves(call)
    with poisoned_allocations():
        return _pull_back(call.invoke(), leaves, upstream)


def _of_reference(call: Call, upstream: Outputs, convert: Callable[[Tensor], Tensor]) -> Outputs:
    """Differentiate the reference by torch's autograd alone, on floats that `convert` has been through."""
    call, _, leaves = on_leaves(call)
    converted: dict[int, Tensor] = {}

    def prepare(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            converted.setdefault(id(tensor), convert(tensor))
        return converted.get(id(tensor), tensor)

    def run(operator: Operator, inputs: Any, outputs: Any, **_: Any) -> Any:
        values = operator.reference(*map_tensors(prepare, tuple(inputs)))
        return values if isinstance(values, tuple) else (values,)

    if call.suite.reference:
        outputs = call.map(prepare).invoke(call.suite.reference)
    else:
        with use_reference(), mock.patch.object(Operator, "__call__", run):
            outputs = call.invoke()
    # Autograd would round a float64 gradient on its way into a narrower leaf.
    return _pull_back(outputs, [converted.get(id(leaf), leaf) for leaf in leaves], upstream)


def faults(call: Call, *, layouts: bool = False) -> Iterator[str]:
    """Yield whatever is wrong with the gradients, for upstream ones that differ in every element.

    They must be as accurate as `accuracy.judge` asks of outputs, and repeat bit for bit. With `layouts`,
    they must be as accurate when the inputs and the upstream gradients are awkward views.
    """
    device, (_, names, leaves) = call.draw.device, on_leaves(call)
    draws = math.ceil(_LEAST_VALUES / min(leaf.numel() or _LEAST_VALUES for leaf in leaves))
    outputs = floats_of(call())
    upstream = tuple(
        Draw(device, out.dtype, 1 + i).normal(draws, *out.shape) for i, out in enumerate(outputs)
    )
    plain = _of_reference(call, upstream, lambda tensor: tensor)
    exact = _of_reference(call, upstream, Tensor.double)

    found = {"the gradient": _of_kernels(call, upstream)}
    if fault := difference(_of_kernels(call, upstream), found["the gradient"]):
        yield f"the gradients of a second run: {fault}"
    for layout in LAYOUTS if layouts else ():
        found[f"on {layout.__name__} views, the gradient"] = _of_kernels(
            call.map(layout), map_tensors(layout, upstream)
        )
    for subject, gradients in found.items():
        for name, *three in zip(names, gradients, plain, exact, strict=True):
            if fault := accuracy.judge(*three)[1]:
                yield f"{subject} of {name} {fault}"
