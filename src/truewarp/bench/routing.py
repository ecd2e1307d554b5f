"""Rows of `route`, `permute` and `combine`, each alone."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from truewarp.bench import timing
from truewarp.bench.operators import confirmed
from truewarp.bench.results import Ceilings, Row
from truewarp.bench.workloads import Workload, another, bytes_moved, counted
from truewarp.ops.verification.suite import Call, Outputs

PEER = "torch"
_TOKENS = (1, 64, 512, 8192)
# The peer takes a dozen launches a call, so more would take seconds to capture. The smallest rows stay in the
# cache, where a model's previous kernel would have left them.
_MOST_COPIES = 128
# The hidden size and experts of each model, and its router's options. Both choose 8.
_MODELS: dict[str, tuple[int, int, dict[str, Any]]] = {
    "Qwen3-30B-A3B": (2048, 128, {}),
    "DeepSeek-V3": (
        7168,
        256,
        {"score": "sigmoid", "biased": True, "groups": 8, "top_groups": 4, "scale": 2.5},
    ),
}


def workloads() -> Iterator[Workload]:
    for operator in _PEERS:
        for model, (width, experts, options) in _MODELS.items():
            sizes = {
                "route": {"experts": experts, "renormalize": True, **options},
                "permute": {"width": width, "experts": experts},
                "combine": {"width": width},
            }[operator]
            dtype = torch.float32 if operator == "route" else torch.bfloat16
            for tokens in _TOKENS:
                shape = f"{model}, {counted(tokens, 'token')}"
                yield Workload(operator, shape, {"rows": tokens, "top_k": 8, **sizes}, dtype)


def _route(call: Call) -> timing.Run:
    logits, top_k = call["logits"], call["top_k"]

    def by_softmax() -> tuple[Tensor, Tensor]:
        best, experts = logits.topk(top_k)
        return best.softmax(1), experts

    def by_groups() -> tuple[Tensor, Tensor]:
        scores = logits.sigmoid()
        merits = (scores + call["bias"]).unflatten(1, (call["groups"], -1))
        of_groups = merits.topk(2, sorted=False).values.sum(2, keepdim=True)
        worst = of_groups.topk(call["groups"] - call["top_groups"], 1, largest=False, sorted=False).indices
        experts = (
            merits.scatter_(1, worst.expand(-1, -1, merits.shape[2]), -torch.inf).flatten(1).topk(top_k)[1]
        )
        weights = scores.gather(1, experts)
        return weights.div_(weights.sum(1, keepdim=True)).mul_(call["scale"]), experts

    return by_groups if "groups" in call.arguments else by_softmax


def _permute(call: Call) -> timing.Run:
    x, experts = call["x"], call["experts"].to(torch.int16)
    bounds = torch.arange(call["expert_count"] + 1, dtype=experts.dtype, device=x.device)
    numbers = torch.arange(experts.numel(), device=x.device)

    def run() -> Outputs:
        ids, order = experts.flatten().sort(stable=True)
        places = torch.empty_like(order).scatter_(0, order, numbers).view(experts.shape)
        return x.index_select(0, order // experts.shape[1]), torch.searchsorted(ids, bounds), places

    return run


def _combine(call: Call) -> timing.Run:
    weights = call["weights"].to(call["rows"].dtype)
    return lambda: (
        functional.embedding_bag(call["places"], call["rows"], mode="sum", per_sample_weights=weights),
    )


_PEERS = {"route": _route, "permute": _permute, "combine": _combine}


def _agree(operator: str, ours: Outputs, theirs: Outputs) -> bool:
    if operator == "permute":
        return all(torch.equal(mine, other.to(mine.dtype)) for mine, other in zip(ours, theirs, strict=True))
    close = (ours[0] - theirs[0]).float().norm(dim=1) <= 2**-6 * ours[0].float().norm(dim=1)
    if operator == "combine":
        return bool(close.all())
    # At a near tie, the rounding of a score decides between two experts.
    return int((~close | (ours[1] != theirs[1]).any(1)).sum()) <= len(close) // 1000


def measure(workload: Workload, device: torch.device, ceilings: Ceilings) -> Row:
    row = Row(workload.operator, workload.shape)
    with timing.measuring(device):
        call = workload.call(device)
        ours = call()
        moved = bytes_moved(call, ours)
        calls = [
            call,
            *(another(call) for _ in range(min(timing.copies_needed(device, moved), _MOST_COPIES) - 1)),
        ]
        peers = [_PEERS[workload.operator](each) for each in calls]
        confirmed(
            row, [(PEER, peers[0])], lambda run: run if _agree(workload.operator, ours, run()) else None
        )
        own = [functools.partial(call.suite.function, **each.arguments) for each in calls]
        row.seconds, row.peers[PEER] = timing.race(
            device, [timing.loop(device, runs) for runs in (own, peers)]
        )
    row.ceiling_share = moved / ceilings.copy_bytes_per_second / row.seconds
    return row
