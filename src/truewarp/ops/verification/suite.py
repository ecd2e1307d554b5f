"""Declaring an operator's cases, and calling the operator on one."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from truewarp.ops.checks import FLOATS
from truewarp.ops.quantization.quantized import Quantized
from truewarp.ops.verification.views import duplicate, map_tensors, tensors_in

BF16, FP16, FP32 = (torch.bfloat16,), (torch.float16,), (torch.float32,)

Arguments = dict[str, Any]
Outputs = tuple[Tensor, ...]

# An invariance yields what it varied, the outputs that it got, and those whose bits they must have.
Comparisons = Iterator[tuple[str, Sequence[Tensor], Sequence[Tensor]]]
Invariance = Callable[["Call"], Comparisons]


class Draw:
    """Seeded random tensors on one device."""

    def __init__(self, device: torch.device | str, dtype: torch.dtype, seed: int = 0) -> None:
        self.device, self.dtype = torch.device(device), dtype
        self._source: dict[str, Any] = {
            "device": self.device,
            "generator": torch.Generator(self.device).manual_seed(seed),
        }

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, **self._source).mul_(scale)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, **self._source)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, **self._source)

    def choice(self, values: Sequence[float], count: int) -> Tensor:
        return torch.tensor(values, device=self.device)[self.integers(0, len(values), count)]

    def poison(self, *shape: int) -> Tensor:
        return torch.full(shape, torch.nan, dtype=self.dtype, device=self.device)


class Case:
    """One setting of a suite's `make`, and the invariances to check on it.

    A `small` case is quick enough for an interpreter or a sanitizer. A `typical` one also stands for its
    operator in the tests of `out=`, errors, graphs, torch.compile and gradients. `gpu_dtypes` spares a
    GPU some of `dtypes`, each of which costs a Triton kernel seconds of compilation.
    """

    def __init__(
        self,
        name: str,
        *invariances: Invariance,
        small: bool = True,
        typical: bool = False,
        dtypes: Sequence[torch.dtype] = FLOATS,
        gpu_dtypes: Sequence[torch.dtype] | None = None,
        **parameters: Any,
    ) -> None:
        self.name = name
        self.invariances = invariances
        self.small = small
        self.typical = typical
        self.dtypes = dtypes
        self.gpu_dtypes = dtypes if gpu_dtypes is None else gpu_dtypes
        self.parameters = parameters


@dataclasses.dataclass(frozen=True)
class Suite:
    """An operator, and all that the shared checks need to know about it."""

    function: Callable[..., Any]
    # Turns a `Draw` and a case's parameters into the function's keyword arguments.
    make: Callable[..., Arguments]
    cases: Sequence[Case]
    # The arguments that have an entry for each row of the outputs.
    per_row: Sequence[str] = ()
    # The arguments that `out` may be.
    in_place: Sequence[str] = ()
    # The arguments that the operator changes, which count as outputs after any that it returns.
    writes: Sequence[str] = ()
    # The parameters of an empty batch.
    empty: Mapping[str, Any] = dataclasses.field(default_factory=lambda: {"rows": 0})
    # Plain PyTorch, for an operator whose reference is not what a user of torch would run.
    plain: Callable[..., Any] | None = None
    # For a function that is made of several operators, or that quantises its result, an exact reference that
    # takes the same arguments.
    reference: Callable[..., Any] | None = None
    # The suite's name, where one function has a suite for each kind of operand.
    label: str | None = None
    differentiable: bool = True

    @property
    def name(self) -> str:
        return self.label or self.function.__name__

    def call(self, draw: Draw, **parameters: Any) -> "Call":
        return Call(self, draw, self.make(draw, **parameters))


@contextlib.contextmanager
def poisoned_allocations() -> Iterator[None]:
    """In this mode torch.empty fills with NaN, so a kernel's outputs and scratch space all start so."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


@dataclasses.dataclass(frozen=True)
class Call:
    """An operator with its arguments."""

    suite: Suite
    draw: Draw
    arguments: Arguments

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def replace(self, **changes: Any) -> "Call":
        return dataclasses.replace(self, arguments=self.arguments | changes)

    def map(self, change: Callable[[Tensor], Tensor], names: Sequence[str] | None = None) -> "Call":
        """Return this call with `change` applied to every tensor, or to those in the arguments named."""
        chosen = [name for name in self.arguments if names is None or name in names]
        return self.replace(**{name: map_tensors(change, self[name]) for name in chosen})

    def tensors(self) -> Outputs:
        """Return every tensor of the arguments."""
        return tensors_in(list(self.arguments.values()))

    def invoke(self, function: Callable[..., Any] | None = None) -> Outputs:
        """Call the operator, or `function` in its place, and do nothing else."""
        returned = (function or self.suite.function)(**self.arguments)
        return (*tensors_in(returned), *(self[name] for name in self.suite.writes))

    def only(self, rows: slice | Tensor) -> "Call":
        """Return this call on some of its rows."""

        def select(value: Any) -> Any:
            return (
                value[rows] if isinstance(value, Quantized) else map_tensors(lambda part: part[rows], value)
            )

        return self.replace(
            **{name: select(self[name]) for name in self.suite.per_row if name in self.arguments}
        )

    def fresh(self) -> "Call":
        """Return this call with its own copies of the arguments that it changes."""
        return self.map(duplicate, self.suite.writes)

    def __call__(self, **changes: Any) -> Outputs:
        """Return the outputs, in which whatever the kernel failed to write is NaN."""
        call = self.replace(**changes).fresh()
        with poisoned_allocations():
            return call.invoke()
