from typing import Any

import torch
from torch import Tensor

from truewarp.ops.routing import combine, permute, route
from truewarp.ops.routing.launch import FEW_COPIES
from truewarp.ops.verification.invariance import SCHEDULES, in_any_layout, on_any_threads
from truewarp.ops.verification.suite import BF16, FP32, Arguments, Call, Case, Comparisons, Draw, Suite


def _make_route(
    draw: Draw,
    rows: int,
    experts: int,
    biased: bool = False,
    copies: int = 0,
    odd: bool = False,
    **options: Any,
) -> Arguments:
    logits = draw.normal(rows, experts, scale=2.0)
    if odd:  # Many ties, among them those of the two zeros and of masked experts.
        logits = logits.round().masked_fill(logits < -1.5, -torch.inf)
    if biased:
        options["bias"] = 0.1 * Draw(draw.device, torch.float32, seed=7).normal(experts)
    if copies:
        options["replicas"] = draw.integers(-experts // 2, 2 * experts, experts, copies).clamp(min=-1).int()
    return {"logits": logits, **options}


def _ids(draw: Draw, rows: int, top_k: int, experts: int, stray: int) -> Tensor:
    return draw.integers(-stray, experts + stray, rows, top_k)


def _make_permute(
    draw: Draw, rows: int, width: int, experts: int, top_k: int, stray: int = 0, only: int | None = None
) -> Arguments:
    ids = _ids(draw, rows, top_k, experts, stray)
    ids = ids if only is None else ids.fill_(only).int()
    return {"x": draw.normal(rows, width), "experts": ids, "expert_count": experts}


def _make_combine(
    draw: Draw, rows: int, width: int, top_k: int, stray: int = 0, shared: bool = False
) -> Arguments:
    places = draw.permutation(rows * top_k + 2 * stray)[: rows * top_k] - stray
    arguments = {
        "rows": draw.normal(rows * top_k, width),
        "places": places.view(rows, top_k).int(),
        "weights": draw.integers(0, 1 << 24, rows, top_k) / (1 << 24),
    }
    return arguments | ({"shared": draw.normal(rows, width)} if shared else {})


def _at_any_size(call: Call) -> Comparisons:
    """Few copies and many have different kernels, so cutting tokens off is compared with dropping them."""
    x, ids = call["x"], call["experts"]
    most = FEW_COPIES // ids.shape[1]
    for count in (1, most, most + 1):
        rows, offsets, places = call(experts=torch.cat([ids[:count], torch.full_like(ids[count:], -1)]))
        cut = (rows[: count * ids.shape[1]], offsets, places[:count])
        yield f"the first {count} tokens", call(x=x[:count], experts=ids[:count]), cut


_DEEPSEEK: Arguments = {"score": "sigmoid", "renormalize": True, "scale": 2.5, "biased": True}
_ROUTE = [
    Case("replicas", in_any_layout, typical=True, rows=37, experts=64, top_k=4, copies=3),
    Case("sigmoid with a bias", in_any_layout, rows=37, experts=64, top_k=6, **_DEEPSEEK),
    Case("softmax", in_any_layout, rows=37, experts=128, top_k=8),
    Case("renormalised", in_any_layout, rows=37, experts=8, top_k=2, renormalize=True),
    Case("groups", in_any_layout, rows=37, experts=256, top_k=8, groups=8, top_groups=4, **_DEEPSEEK),
    Case("groups of an odd size", rows=37, experts=28, top_k=9, groups=4, top_groups=2, dtypes=FP32),
    Case("a group to a lane", rows=37, experts=96, top_k=5, groups=32, top_groups=7, **_DEEPSEEK),
    Case("sqrt_softplus", rows=37, experts=384, top_k=6, score="sqrt_softplus", biased=True, scale=1.5),
    Case("a biased softmax", rows=37, experts=61, top_k=3, biased=True, renormalize=True),
    Case("ties and masks", rows=37, experts=45, top_k=32, odd=True),
    Case("the most experts", rows=37, experts=1024, top_k=32, score="sigmoid"),
    Case("many rows", *SCHEDULES, small=False, rows=4099, experts=60, top_k=4, copies=3),
    Case(
        "many biased rows", *SCHEDULES, small=False, dtypes=FP32, rows=300, experts=40, top_k=4, **_DEEPSEEK
    ),
]
_PERMUTE = [
    Case("few copies", in_any_layout, typical=True, rows=37, width=576, experts=16, top_k=4),
    Case("ids outside the experts", in_any_layout, rows=37, width=2501, experts=7, top_k=3, stray=2),
    Case("several chunks", in_any_layout, rows=700, width=72, experts=128, top_k=8, stray=9),
    Case("the most experts", dtypes=BF16, rows=300, width=9, experts=1024, top_k=11),
    Case("all on one expert", dtypes=BF16, rows=1500, width=8, experts=5, top_k=2, only=3),
    Case("many rows", _at_any_size, on_any_threads, small=False, rows=1031, width=1032, experts=60, top_k=4),
    Case("long chunks", small=False, dtypes=BF16, rows=40_001, width=8, experts=33, top_k=7, stray=1),
]
_COMBINE = [
    Case("a shared expert", in_any_layout, typical=True, rows=37, width=576, top_k=8, shared=True),
    Case("places outside the rows", in_any_layout, rows=37, width=2501, top_k=3, stray=20),
    Case("many choices", rows=19, width=72, top_k=21, stray=20),
    Case("many rows", *SCHEDULES, small=False, rows=1100, width=264, top_k=6, shared=True),
]
SUITES = [
    Suite(route, _make_route, _ROUTE, per_row=("logits",)),
    Suite(permute, _make_permute, _PERMUTE),
    Suite(combine, _make_combine, _COMBINE, per_row=("places", "weights", "shared")),
]
