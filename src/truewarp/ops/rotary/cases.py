from typing import Any

from truewarp.ops.rotary import rope, rope_table
from truewarp.ops.verification.invariance import SCHEDULES, in_any_layout
from truewarp.ops.verification.suite import Arguments, Case, Draw, Suite


def _make(
    draw: Draw,
    rows: int,
    dim: int,
    heads: tuple[int, int] = (3, 1),
    rotary: int | None = None,
    context: int = 1000,
    stray: int = 0,
    **options: Any,
) -> Arguments:
    return {
        "q": draw.normal(rows, heads[0], dim),
        "k": draw.normal(rows, heads[1], dim),
        "positions": draw.integers(-stray, context + stray, rows),
        "cos_sin": rope_table(context, rotary or dim, device=draw.device),
        **options,
    }


_CASES = [
    Case("halves", in_any_layout, typical=True, rows=37, dim=128, heads=(8, 2)),
    Case("interleaved", in_any_layout, rows=37, dim=64, interleaved=True),
    Case("partial", in_any_layout, typical=True, rows=37, dim=80, rotary=32),
    Case("partial and odd", in_any_layout, rows=37, dim=77, rotary=22, heads=(7, 7)),
    Case("partial and interleaved", in_any_layout, rows=37, dim=256, rotary=50, interleaved=True),
    Case("positions outside the table", rows=67, dim=64, rotary=48, stray=300),
    Case("groups of heads", in_any_layout, rows=1400, dim=96, rotary=32, heads=(9, 3), stray=30),
    Case("groups of interleaved heads", in_any_layout, rows=1400, dim=128, heads=(9, 3), interleaved=True),
    Case("many rows", *SCHEDULES, small=False, rows=4099, dim=128, heads=(7, 2)),
    Case("many heads", *SCHEDULES, small=False, rows=35, dim=128, heads=(128, 16)),
]
SUITES = [Suite(rope, _make, _CASES, per_row=("q", "k", "positions"), in_place=("q", "k"))]
