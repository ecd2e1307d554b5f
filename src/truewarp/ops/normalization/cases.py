from typing import Any

import torch

from truewarp.ops.normalization import add_rms_norm, rms_norm
from truewarp.ops.verification.invariance import SCHEDULES, in_any_layout
from truewarp.ops.verification.suite import BF16, FP32, Arguments, Call, Case, Comparisons, Draw, Suite


def _make(
    draw: Draw,
    rows: int,
    width: int,
    heads: tuple[int, ...] = (),
    per_head: bool = False,
    scale: float = 1.0,
    **options: Any,
) -> Arguments:
    """One count of `heads` gives x that dimension, and two give a pair."""
    shapes: list[tuple[int, ...]] = [(count, width) for count in heads] or [(width,)]
    x = tuple(draw.normal(rows, *shape, scale=scale) for shape in shapes)
    weight = tuple(draw.normal(*(shape if per_head else shape[-1:])) for shape in shapes)
    return ({"x": x, "weight": weight} if len(x) == 2 else {"x": x[0], "weight": weight[0]}) | options


def _make_sum(draw: Draw, **parameters: Any) -> Arguments:
    arguments = _make(draw, **parameters)
    return arguments | {"residual": draw.normal(*arguments["x"].shape, scale=parameters.get("scale", 1.0))}


def _paired_or_single(call: Call) -> Comparisons:
    singles = [call(x=x, weight=weight)[0] for x, weight in zip(call["x"], call["weight"], strict=True)]
    yield "one tensor at a time", singles, call()


def _fused_or_not(call: Call) -> Comparisons:
    arguments = dict(call.arguments)
    total = torch.add(arguments.pop("x"), arguments.pop("residual"))
    yield "a sum and then a norm", (rms_norm(total, **arguments), total), call()


def _cases(*shared: Any) -> list[Case]:
    # Only fp32 outputs show every change in the order of a sum.
    long: dict[str, Any] = {"small": False, "dtypes": FP32, "gpu_dtypes": FP32 + BF16}
    return [
        Case("whole vectors", in_any_layout, *shared, typical=True, rows=37, width=576),
        Case("odd width", in_any_layout, *shared, rows=37, width=1001),
        Case("narrow", *shared, rows=301, width=3),
        Case("weight offset", *shared, rows=37, width=264, weight_offset=1.0),
        Case("eps that matters", *shared, rows=37, width=264, scale=0.01, eps=1e-4),
        Case("squares that overflow fp16", *shared, rows=37, width=264, scale=3000.0),
        Case("per head", in_any_layout, *shared, rows=19, width=80, heads=(7,), per_head=True),
        Case("widest gradient in registers", *shared, rows=5, width=8192),
        Case("gradient read twice", *shared, rows=5, width=8200),
        Case("widest in registers", in_any_layout, *shared, rows=3, width=16384),
        Case("read twice", in_any_layout, *shared, rows=3, width=16392),
        Case("many rows", *SCHEDULES, *shared, small=False, rows=4099, width=328),
        Case("many wide rows", *SCHEDULES, *shared, **long, rows=1100, width=4096),
        Case("wider rows", *SCHEDULES, *shared, **long, rows=300, width=16392),
        Case("very wide", *SCHEDULES, *shared, small=False, rows=9, width=100_003),
    ]


_PAIRS = [
    Case("pair", in_any_layout, _paired_or_single, typical=True, rows=19, width=128, heads=(4, 2)),
    Case("pair per head", _paired_or_single, rows=19, width=72, heads=(3, 1), per_head=True),
    Case("many pairs", *SCHEDULES, _paired_or_single, small=False, rows=2100, width=128, heads=(4, 1)),
]
SUITES = [
    Suite(rms_norm, _make, _cases() + _PAIRS, per_row=("x",), in_place=("x",)),
    Suite(
        add_rms_norm, _make_sum, _cases(_fused_or_not), per_row=("x", "residual"), in_place=("x", "residual")
    ),
]
