"""Finding every family's cases, and running them."""

import dataclasses
import functools
import importlib
import importlib.util
import pkgutil
import time
import traceback

import torch

from truewarp import ops
from truewarp.ops import dispatch, native
from truewarp.ops.verification import accuracy
from truewarp.ops.verification.invariance import difference
from truewarp.ops.verification.suite import Call, Case, Comparisons, Draw, Suite

DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


@functools.cache
def suites() -> dict[str, Suite]:
    """Return each operator's suite, by the operator's name."""
    modules = [
        f"{ops.__name__}.{found.name}.cases" for found in pkgutil.iter_modules(ops.__path__) if found.ispkg
    ]
    families = [importlib.import_module(module) for module in modules if importlib.util.find_spec(module)]
    return dict(sorted((suite.name, suite) for family in families for suite in family.SUITES))


def require_kernels(device: torch.device) -> None:
    """Build the kernels for `device`, and raise if a reference would run in their place."""
    if dispatch._reference_forced or native.library(device) is None:
        raise native.KernelsUnavailable(
            f"the PyTorch references are standing in for the {device.type} kernels, so there is nothing "
            "to measure. `truewarp build --explain` shows which compilers were found"
        )


@dataclasses.dataclass
class Outcome:
    operator: str
    case: str
    dtype: str
    # The largest RMS error of any output, over plain PyTorch's. It is 0 if all are exact.
    error_ratio: float = 0.0
    comparisons: int = 0
    values_compared: int = 0
    accuracy_failures: list[str] = dataclasses.field(default_factory=list)
    invariance_failures: list[str] = dataclasses.field(default_factory=list)
    seconds: float = 0.0

    @property
    def failures(self) -> list[str]:
        return self.accuracy_failures + self.invariance_failures


@dataclasses.dataclass(frozen=True)
class Trial:
    """One case in one dtype on one device."""

    suite: Suite
    case: Case
    dtype: torch.dtype
    device: torch.device

    def __str__(self) -> str:
        return f"{self.suite.name}-{self.case.name}-{DTYPE_NAMES[self.dtype]}-{self.device}".replace(" ", "_")

    def call(self, seed: int = 0, **changes: object) -> Call:
        return self.suite.call(Draw(self.device, self.dtype, seed), **(self.case.parameters | changes))

    def run(self, *, invariances: bool = True) -> Outcome:
        """Check the kernel. Every failure is collected, since their pattern usually names the cause."""
        require_kernels(self.device)
        started = time.perf_counter()
        outcome = Outcome(self.suite.name, self.case.name, DTYPE_NAMES[self.dtype])
        failures = outcome.accuracy_failures
        try:
            call = self.call()
            _check_accuracy(call, outcome)
            failures = outcome.invariance_failures
            for invariance in self.case.invariances if invariances else ():
                _compare(invariance(call), outcome)
        except Exception as error:  # One kernel's crash should not hide the verdict on the others.
            failures.append("".join(traceback.format_exception(error, limit=-4)).strip())
        outcome.seconds = time.perf_counter() - started
        return outcome


def _check_accuracy(call: Call, outcome: Outcome) -> None:
    results = accuracy.found(call), accuracy.plain(call), accuracy.exact(call)
    for index, outputs in enumerate(zip(*results, strict=True)):
        ratio, fault = accuracy.judge(*outputs)
        outcome.error_ratio = max(outcome.error_ratio, ratio)
        if fault:
            outcome.accuracy_failures.append(f"output {index} {fault}")


def _compare(comparisons: Comparisons, outcome: Outcome) -> None:
    for varied, got, expected in comparisons:
        outcome.comparisons += 1
        outcome.values_compared += sum(output.numel() for output in got)
        if fault := difference(got, expected):
            outcome.invariance_failures.append(f"{varied}: {fault}")


def trials(device: torch.device | str) -> list[Trial]:
    device = torch.device(device)
    return [
        Trial(suite, case, dtype, device)
        for suite in suites().values()
        for case in suite.cases
        for dtype in (case.dtypes if device.type == "cpu" else case.gpu_dtypes)
    ]
