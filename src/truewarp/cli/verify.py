"""`truewarp verify`: every operator's accuracy and invariance on this machine."""

import argparse
import dataclasses
import itertools
import json
import math
from typing import TYPE_CHECKING, Any

from rich import box
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from truewarp.cli.terminal import console, plain
from truewarp.errors import InputError

if TYPE_CHECKING:
    from truewarp.ops.verification.trials import Outcome

_FAILURES_SHOWN = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument("--op", action="append", metavar="NAME", help="only this operator; may be repeated")
    parser.add_argument("--json", action="store_true", help="print every case's outcome as JSON")


def _verdict(failed: int) -> Text:
    return Text(f"{failed} FAILED", "bold red") if failed else Text("ok", "green")


def _table(outcomes: "list[Outcome]") -> Table:
    table = Table("operator", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("cases", "accuracy", "error", "same bits", "values compared", "seconds"):
        table.add_column(heading, justify="right")
    for operator, found in itertools.groupby(outcomes, lambda outcome: outcome.operator):
        group = list(found)
        ratio = max(outcome.error_ratio for outcome in group)
        table.add_row(
            operator,
            str(len(group)),
            _verdict(sum(bool(outcome.accuracy_failures) for outcome in group)),
            f"{ratio:.2f}x" if ratio else "exact",
            _verdict(sum(bool(outcome.invariance_failures) for outcome in group)),
            f"{sum(outcome.values_compared for outcome in group):,}",
            f"{sum(outcome.seconds for outcome in group):.1f}",
        )
    return table


def _print_report(machine: dict[str, str], outcomes: "list[Outcome]") -> None:
    screen = console()
    screen.print(plain(", ".join(f"{name} {value}" for name, value in machine.items())))
    screen.print(_table(outcomes))
    screen.print("The error column: worst RMS error against float64, over PyTorch's. 2x passes.")
    failed = [outcome for outcome in outcomes if outcome.failures]
    for outcome in failed:
        screen.print(f"\n{outcome.operator}, {outcome.case}, {outcome.dtype}", style="bold red")
        for failure in outcome.failures[:_FAILURES_SHOWN]:
            screen.print(f"  {plain(failure)}", soft_wrap=True)
        if len(outcome.failures) > _FAILURES_SHOWN:
            screen.print(f"  and {len(outcome.failures) - _FAILURES_SHOWN} more, which --json lists")
    count = len(outcomes)
    screen.print(f"\n{len(failed)} of {count} cases failed" if failed else f"All {count} cases passed")


def _as_json(outcome: "Outcome") -> dict[str, Any]:
    ratio = outcome.error_ratio if math.isfinite(outcome.error_ratio) else None
    return dataclasses.asdict(outcome) | {"error_ratio": ratio, "passed": not outcome.failures}


def run(arguments: argparse.Namespace) -> int:
    from truewarp.ops.devices import choose_device
    from truewarp.ops.verification import machine, trials

    names = arguments.op or list(trials.suites())
    for name in names:
        if name not in trials.suites():
            raise InputError(f"there is no operator {name!r}; there are {', '.join(trials.suites())}")
    device = choose_device(arguments.device)
    trials.require_kernels(device)

    chosen = [trial for trial in trials.trials(device) if trial.suite.name in names]
    errors = console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task, outcomes = progress.add_task("", total=len(chosen)), []
        for trial in chosen:
            progress.update(task, description=trial.suite.name)
            outcomes.append(trial.run())
            progress.advance(task)

    passed = not any(outcome.failures for outcome in outcomes)
    if arguments.json:
        cases = [_as_json(outcome) for outcome in outcomes]
        print(json.dumps({"machine": machine.describe(device), "passed": passed, "cases": cases}))
    else:
        _print_report(machine.describe(device), outcomes)
    return 0 if passed else 1
