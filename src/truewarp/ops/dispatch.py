"""Takes a checked call to its kernel: directly, or by way of autograd or torch.compile."""

import contextlib
import functools
import pkgutil
import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, strided
from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_compiling, is_dynamo_compiling

from truewarp.ops import native
from truewarp.ops.checks import FLOATS, is_traced

_LIBRARY = torch.library.Library("truewarp", "DEF")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_reference_forced = False


@contextlib.contextmanager
def use_reference() -> Iterator[None]:
    """Run every operator's reference in place of its kernel, in all threads, to compare the two."""
    global _reference_forced
    before, _reference_forced = _reference_forced, True
    try:
        yield
    finally:
        _reference_forced = before


def is_plain_call(x: Any, weight: Any) -> bool:
    """Whether a call on these may go straight to a kernel: plain tensors, eager, and without gradients."""
    return (
        type(x) in _PLAIN_TYPES
        and type(weight) in _PLAIN_TYPES
        and not (is_dynamo_compiling() or _reference_forced or _len_torch_dispatch_stack())
        and not ((x.requires_grad or weight.requires_grad) and is_grad_enabled())
    )


class Operator:
    """One computation, with its reference and a kernel for each class of device.

    A kernel takes the inputs followed by the outputs, and fills the outputs. It is the native function
    called `name`, or on a GPU the launcher at the import path `triton` if there is one. The reference
    takes the inputs and returns the outputs. An operator that is `in_place` updates only a part of its
    outputs, so its reference is called like a kernel.

    `hopper` names a native function that only Hopper's library has. There it is offered each call
    before the launcher, and returns whether it took it. For a fusion that only Hopper has, `parts` is
    the kernel for every other call, made of other operators.

    `attempt` names a native function that checks its own arguments, and returns whether it ran. Once the
    kernel has been found for a device, it is in `attempts` for the public function to try first.

    `inputs` and `outputs` are written as in a torch schema. An optional output that is None is skipped.
    """

    def __init__(
        self,
        name: str,
        *,
        inputs: str,
        outputs: str,
        reference: Callable[..., Any],
        triton: str | None = None,
        hopper: str | None = None,
        parts: Callable[..., None] | None = None,
        attempt: str | None = None,
        differentiable: bool = True,
        in_place: bool = False,
    ) -> None:
        self.name = name
        self.reference = reference
        self.differentiable = differentiable
        self.attempts: dict[torch.device, Callable[..., bool]] = {}
        self._attempt = attempt
        self._triton = triton
        self._hopper = hopper
        self._parts = parts
        self._in_place = in_place
        self._input_count = inputs.count(",") + 1
        self._kernels: dict[torch.device, Callable[..., None]] = {}

        mutable = ", ".join(
            output.replace("Tensor", f"Tensor({alias}!)")
            for alias, output in zip(string.ascii_lowercase, outputs.split(", "), strict=False)
        )
        self.opaque = _register(name, f"({inputs}, {mutable}) -> ()", self.run, lambda *_: None)
        self.opaque_gradients = _register(
            f"{name}_gradients",
            f"({inputs}, Tensor?[] upstream, int[] wanted) -> Tensor[]",
            self.gradients,
            lambda *arguments: [
                arguments[index].new_empty(arguments[index].shape) for index in arguments[-1]
            ],
        )

    def __call__(self, inputs: Sequence[Any], outputs: Sequence[Any], *, callers_out: bool = False) -> Any:
        """Compute and return `outputs`. `callers_out` says that they came in through `out=`."""
        if self.differentiable and is_grad_enabled() and _needs_grad(inputs):
            if callers_out:
                raise ValueError("out= cannot be used when an input requires grad; use torch.no_grad()")
            if is_compiling():
                # Dynamo refuses an autograd function that gets one tensor twice, as self-attention's offsets.
                inputs = [value.view_as(value) if isinstance(value, Tensor) else value for value in inputs]
            return _WithGradients.apply(self, outputs, *inputs)
        if is_traced():
            self.opaque(*inputs, *outputs)
            return outputs
        # Eager calls skip torch's dispatcher, which costs as much as a small kernel.
        self.run(*inputs, *outputs)
        if callers_out:
            torch.autograd.graph.increment_version([output for output in outputs if output is not None])
        return outputs

    def shortcut(self, x: Any, weight: Any) -> Callable[..., None] | None:
        """Return the kernel if this is the commonest kind of call, and None if the full checks must run.

        Those take as long as a launch. The commonest call is a plain one, on two dense tensors of one
        float dtype and one device. Their shapes are for the caller to check.
        """
        if not is_plain_call(x, weight):
            return None
        dtype, device = x.dtype, x.device
        if dtype is not weight.dtype or dtype not in FLOATS or device != weight.device:
            return None
        if x.layout is not strided or weight.layout is not strided:
            return None
        return self._kernels.get(device)

    def run(self, *arguments: Any) -> None:
        device = arguments[0].device
        if _reference_forced:
            self._run_reference(*arguments)
        else:
            (self._kernels.get(device) or self._find_kernel(device))(*arguments)

    def _find_kernel(self, device: torch.device) -> Callable[..., None]:
        library = native.library(device)
        if library is None:
            return self._run_reference
        if self._parts:
            kernel = self._parts
        elif self._triton and device.type == "cuda":
            kernel = functools.partial(_launch_on, device, pkgutil.resolve_name(self._triton))
        else:
            kernel = getattr(library, self.name)
        if self._hopper and hasattr(library, self._hopper):
            kernel = functools.partial(_offer, getattr(library, self._hopper), kernel)
        if self._attempt:
            self.attempts[device] = getattr(library, self._attempt)
        self._kernels[device] = kernel
        return kernel

    @torch.no_grad()
    def _run_reference(self, *arguments: Any) -> None:
        if self._in_place:
            self.reference(*arguments)
            return
        values = _as_tuple(self.reference(*arguments[: self._input_count]))
        for output, value in zip(arguments[self._input_count :], values, strict=True):
            if output is not None:
                output.copy_(value)

    def gradients(self, *arguments: Any) -> list[Tensor]:
        """Differentiate the reference. Takes the inputs, the outputs' gradients and the inputs' indices."""
        *inputs, upstream, wanted = arguments

        def forward(*varied: Tensor) -> list[Tensor]:
            replaced = dict(zip(wanted, varied, strict=True))
            values = _as_tuple(self.reference(*(replaced.get(i, value) for i, value in enumerate(inputs))))
            return [value for value, gradient in zip(values, upstream, strict=True) if gradient is not None]

        with torch.autocast(inputs[0].device.type, enabled=False):
            pull_back = torch.func.vjp(forward, *(inputs[index] for index in wanted))[1]
            found = pull_back([gradient for gradient in upstream if gradient is not None])
        # A registered operator's results may not alias each other, as both gradients of a sum would.
        return [gradient.clone(memory_format=torch.contiguous_format) for gradient in found]


class _WithGradients(torch.autograd.Function):
    """The kernel going forward, and the reference's derivative going back."""

    @staticmethod
    def forward(ctx: Any, operator: Operator, templates: Sequence[Any], *inputs: Any) -> tuple[Any, ...]:
        ctx.operator = operator
        ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs]
        ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in inputs])
        outputs = tuple(None if template is None else torch.empty_like(template) for template in templates)
        (operator.opaque if is_traced() else operator.run)(*inputs, *outputs)
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = zip(ctx.saved_tensors, ctx.constants, strict=True)
        inputs = [constant if tensor is None else tensor for tensor, constant in saved]
        wanted = [index for index, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
        gradients = ctx.operator.opaque_gradients if is_traced() else ctx.operator.gradients
        found = dict(zip(wanted, gradients(*inputs, list(upstream), wanted), strict=True))
        return None, None, *[found.get(index) for index in range(len(inputs))]


def _register(name: str, signature: str, run: Callable[..., Any], describe: Callable[..., Any]) -> Any:
    """Register `run` as an operator that torch.compile calls without looking inside."""
    _LIBRARY.define(name + signature)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"truewarp::{name}", describe, lib=_LIBRARY)
    return getattr(torch.ops.truewarp, name).default


def _offer(first: Callable[..., bool], otherwise: Callable[..., None], *arguments: Any) -> None:
    if not first(*arguments):
        otherwise(*arguments)


def _launch_on(device: torch.device, launcher: Callable[..., None], *arguments: Any) -> None:
    # Triton launches on the current device, whichever one holds the tensors.
    if torch.cuda.current_device() == device.index:
        launcher(*arguments)
    else:
        with torch.cuda.device(device):
            launcher(*arguments)


def _needs_grad(inputs: Sequence[Any]) -> bool:
    # A generator would take twice as long.
    for value in inputs:  # noqa: SIM110
        if getattr(value, "requires_grad", False):
            return True
    return False


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return values if isinstance(values, tuple) else (values,)
