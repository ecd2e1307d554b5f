from collections.abc import Sequence
from typing import Any

import torch

from truewarp.ops.gemm import gated_linear, linear
from truewarp.ops.gemm.cases import as_in_triton, rounded_once
from truewarp.ops.grouped_gemm import grouped_linear, reference
from truewarp.ops.grouped_gemm.groups import spans
from truewarp.ops.grouped_gemm.layer import moe
from truewarp.ops.routing import combine
from truewarp.ops.verification.invariance import (
    ROW_COUNTS,
    SCHEDULES,
    in_any_batch,
    in_any_layout,
    on_any_threads,
)
from truewarp.ops.verification.suite import BF16, FP16, FP32, Arguments, Call, Case, Comparisons, Draw, Suite


def draw_offsets(draw: Draw, rows: int, experts: int, busy: Sequence[int] | None = None) -> torch.Tensor:
    """Deal the rows out at random, to all experts or to those that are `busy`."""
    owners = draw.choice(busy or range(experts), rows)
    return (owners < torch.arange(experts + 1, device=draw.device)[:, None]).sum(1, dtype=torch.int32)


def _make(
    draw: Draw,
    rows: int,
    experts: int,
    n: int,
    k: int,
    busy: Sequence[int] | None = None,
    gate: str | None = None,
    fp32_out: bool = False,
) -> Arguments:
    return {
        "x": draw.normal(rows, k),
        "weight": draw.normal(experts, n, k, scale=k**-0.5),
        "offsets": draw_offsets(draw, rows, experts, busy),
        "gate": gate,
        "out_dtype": torch.float32 if fp32_out else None,
    }


def _plain(x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor, **options: Any) -> torch.Tensor:
    if not x.is_cuda or options["out_dtype"] in (None, x.dtype):
        return grouped_linear(x, weight, offsets, **options)
    # The reference would widen the inputs and leave the tensor cores, which sum less exactly.
    owned = spans(offsets, len(x))
    return torch.cat([torch.mm(x[rows], weight[expert].T, out_dtype=torch.float32) for expert, rows in owned])


def as_each_expert_alone(call: Call) -> Comparisons:
    x, weight, gate, products = call["x"], call["weight"], call["gate"], []
    for expert, rows in spans(call["offsets"], len(x)):
        if gate is None:
            products.append(linear(x[rows], weight[expert], out_dtype=call["out_dtype"]))
        else:
            products.append(gated_linear(x[rows], weight[expert], kind=gate))
    yield "a dense product for each expert", call(), (torch.cat(products),)


def in_any_groups(call: Call) -> Comparisons:
    """A row's bits depend on neither the number of rows nor how many of them share its expert."""
    (whole,), offsets = call(), call["offsets"]
    yield "a second run", call(), (whole,)
    for count in (count for count in ROW_COUNTS if count < len(whole)):
        kept = call.draw.permutation(len(whole))[:count].sort().values
        fewer = call(x=call["x"][kept], offsets=torch.searchsorted(kept, offsets.long()))
        yield f"{count} of the rows", fewer, (whole[kept],)


def _rounded_in_any_groups(call: Call) -> Comparisons:
    """Hopper stores 16-bit results by another route than fp32 ones."""
    yield from rounded_once(call)
    yield from in_any_groups(call.replace(out_dtype=None))


_ALONE = as_each_expert_alone
_SMALL: dict[str, Any] = {"rows": 45, "experts": 5, "n": 80, "k": 128}
_ODD: dict[str, Any] = {"gpu_dtypes": FP16, "rows": 150, "experts": 3, "n": 38, "k": 75}
# Hopper's own kernel takes a K that is a multiple of 64. Here no tile divides a size.
_HOPPER: dict[str, Any] = {"dtypes": (), "gpu_dtypes": BF16 + FP16}
_LARGE: dict[str, Any] = {"small": False, "rows": 9000, "experts": 24, **_HOPPER}
_DEEP: dict[str, Any] = {"n": 1040, "k": 1088, **_LARGE}
_CASES = [
    Case("several experts", _ALONE, typical=True, gpu_dtypes=BF16 + FP16, **_SMALL),
    Case("gated", _ALONE, typical=True, gpu_dtypes=BF16 + FP16, gate="silu", **_SMALL),
    Case("odd sizes", _ALONE, fp32_out=True, **_ODD),
    Case("another gate", _ALONE, gate="gelu_tanh", **_ODD),
    Case("views", in_any_layout, dtypes=BF16, fp32_out=True, **_SMALL),
    Case("one expert has all", _ALONE, dtypes=FP16, rows=300, experts=70, n=16, k=64, busy=[33]),
    Case("most have none", _ALONE, dtypes=FP16, rows=40, experts=300, n=16, k=64, busy=[0, 127, 128, 299]),
    Case(
        "many rows",
        *(_ALONE, in_any_groups, on_any_threads),
        small=False, gpu_dtypes=FP32, rows=1100, experts=6, n=48, k=272, fp32_out=True,
    ),
    Case("a few tiles", _ALONE, rows=700, experts=3, n=272, k=192, **_HOPPER),
    Case("many tiles", _ALONE, in_any_groups, _rounded_in_any_groups, as_in_triton, fp32_out=True, **_DEEP),
    Case("many gated tiles", _ALONE, in_any_groups, gate="silu", **_DEEP),
    Case("blocks that share x", _ALONE, in_any_groups, fp32_out=True, n=1000, k=1088, **_LARGE),
    Case("several bands", _ALONE, n=1040, k=128, busy=[3, 23, 23], **_LARGE),
]  # fmt: skip


def _make_layer(
    draw: Draw,
    rows: int,
    experts: int,
    hidden: int,
    inner: int,
    top_k: int,
    shared: bool = False,
    spare_ids: int = 0,
    kind: str = "silu",
) -> Arguments:
    """With `spare_ids`, some tokens choose experts that do not exist."""
    weights, chosen = draw.normal(rows, experts + spare_ids).float().softmax(1).topk(top_k)
    return {
        "x": draw.normal(rows, hidden),
        "gate_up": draw.normal(experts, 2 * inner, hidden, scale=hidden**-0.5),
        "down": draw.normal(experts, hidden, inner, scale=inner**-0.5),
        "weights": weights / weights.sum(1, keepdim=True),
        "experts": (chosen - spare_ids // 2).int(),
        "kind": kind,
        "shared": draw.normal(rows, hidden) if shared else None,
    }


def _as_dense_layers(call: Call) -> Comparisons:
    """Every expert runs on every token, and `combine` picks from their results."""
    x, chosen = call["x"], call["experts"]
    matrices = zip(call["gate_up"], call["down"], strict=True)
    every = torch.cat(
        [linear(gated_linear(x, first, kind=call["kind"]), second) for first, second in matrices]
    )
    places = chosen * len(x) + torch.arange(len(x), device=x.device, dtype=torch.int32)[:, None]
    yield "dense layers", call(), (combine(every, places, call["weights"], shared=call["shared"]),)


_DENSE = _as_dense_layers
_LAYER: dict[str, Any] = {"experts": 5, "hidden": 128, "inner": 64, "top_k": 2}
_LAYER_CASES = [
    Case("a shared expert", _DENSE, typical=True, gpu_dtypes=BF16 + FP16, rows=23, shared=True, **_LAYER),
    Case("ids out of range", _DENSE, gpu_dtypes=BF16, rows=23, spare_ids=4, **_LAYER),
    Case("odd sizes", _DENSE, gpu_dtypes=FP16, rows=37, experts=3, hidden=75, inner=19, top_k=3, kind="gelu"),
    Case("many tokens", *SCHEDULES, small=False, gpu_dtypes=FP32, rows=300, **_LAYER),
    Case(
        "many experts",
        *(_DENSE, in_any_batch),
        small=False, rows=2100, experts=128, hidden=512, inner=192, top_k=8, **_HOPPER,
    ),
]  # fmt: skip

SUITES = [
    Suite(grouped_linear, _make, _CASES, plain=_plain),
    Suite(
        moe, _make_layer, _LAYER_CASES, per_row=("x", "weights", "experts", "shared"), reference=reference.moe
    ),
]
