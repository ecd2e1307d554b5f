from typing import Any

from truewarp.ops.activation import gated_activation, gelu
from truewarp.ops.activation.reference import FUNCTIONS
from truewarp.ops.verification.invariance import SCHEDULES, in_any_layout
from truewarp.ops.verification.suite import Arguments, Case, Draw, Suite


def _make(draw: Draw, rows: int, width: int, scale: float = 3.0, **options: Any) -> Arguments:
    return {"x": draw.normal(rows, width, scale=scale), **options}


_GATED = [
    Case("whole vectors", in_any_layout, typical=True, rows=37, width=2 * 256),
    *(Case(kind, in_any_layout, rows=37, width=2 * 501, kind=kind) for kind in FUNCTIONS),
    *(Case(f"{kind} far from zero", rows=37, width=2 * 264, kind=kind, scale=40.0) for kind in FUNCTIONS),
    Case("silu with a limit", rows=37, width=2 * 264, limit=2.0),
    Case("many rows", *SCHEDULES, small=False, rows=4099, width=2 * 136),
    Case("very wide", *SCHEDULES, small=False, rows=3, width=2 * 150_001),
]
_PLAIN = [
    Case("exact", in_any_layout, typical=True, rows=37, width=1001),
    Case("tanh", in_any_layout, rows=37, width=1000, approximate="tanh"),
    Case("far from zero", in_any_layout, rows=37, width=264, scale=40.0),
    Case("two packs to a thread", in_any_layout, rows=500, width=2120),
    Case("two packs to a thread with tanh", in_any_layout, rows=500, width=2120, approximate="tanh"),
    Case("many rows", *SCHEDULES, small=False, rows=4099, width=520),
]
SUITES = [
    Suite(gated_activation, _make, _GATED, per_row=("x",)),
    Suite(gelu, _make, _PLAIN, per_row=("x",), in_place=("x",)),
]
