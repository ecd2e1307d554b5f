"""Rows of the gated delta rule and lightning attention, against fla-core."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from truewarp.bench import timing
from truewarp.bench.operators import confirmed
from truewarp.bench.results import Ceilings, Row
from truewarp.bench.workloads import Workload
from truewarp.ops.verification.suite import Call, Outputs

PEER = "fla-core"
OPERATORS = ("gated_delta_rule", "lightning_attention")
_PROMPTS = ((1, 8192), (8, 1024))
_BATCHES = (1, 16, 64, 256)
# A model's layers share these.
_SHARED = ("slots", "cu_seqlens")


def workloads() -> Iterator[Workload]:
    delta, lightning = OPERATORS
    layers = (
        (delta, "32 heads of 128", {"heads": (32, 32), "normalize": True}, _BATCHES),
        (delta, "Qwen3-Next", {"heads": (16, 32), "normalize": True}, (1, 256)),
        (lightning, "32 heads of 128", {"heads": (32, 32)}, _BATCHES),
    )
    for operator, name, options, batches in layers:
        for requests, length in (*_PROMPTS, *((batch, 1) for batch in batches)):
            form = "recurrent" if length == 1 else "chunked"
            sizes = {"form": form, "lengths": [length] * requests, "spare_slots": 0}
            yield Workload(operator, f"{name}, {form} {requests}x{length}", sizes | options)


def _peer(call: Call) -> timing.Run:
    """It gets its easiest input: a rectangular batch, and a copy of the states in the requests' order."""
    from fla.ops import gated_delta_rule, simple_gla

    def batched(name: str) -> Tensor:
        return call[name].unflatten(0, (len(call["slots"]), -1))

    chunked = call["form"] == "chunked"
    if "beta" in call.arguments:
        rule = gated_delta_rule
        function = rule.chunk_gated_delta_rule if chunked else rule.fused_recurrent_gated_delta_rule
        gates = {"g": batched("log_decay"), "beta": batched("beta"), "use_qk_l2norm_in_kernel": True}
    else:
        # Its lightning attention calls these, after making decays of its own.
        function = simple_gla.chunk_simple_gla if chunked else simple_gla.fused_recurrent_simple_gla
        gates = {"g_gamma": call["log_decay"]}
    states = {"initial_state": call["states"][call["slots"]], "output_final_state": True}
    return functools.partial(function, *map(batched, "qkv"), **gates, **states, state_v_first=True)


def _agree(ours: Outputs, theirs: Outputs) -> bool:
    return all(
        (mine.float() - other.view_as(mine)).norm() <= 2**-6 * mine.float().norm()
        for mine, other in zip(ours, theirs, strict=True)
    )


def measure(workload: Workload, device: torch.device, ceilings: Ceilings) -> Row:
    row = Row(workload.operator, workload.shape)
    with timing.measuring(device):
        call = workload.call(device)
        out, states = call()
        ours = out, states[call["slots"]]
        moved = sum(tensor.nbytes for tensor in (*call.tensors(), *ours))
        own = [name for name in call.arguments if name not in _SHARED]
        calls = [call.map(torch.clone, own) for _ in range(timing.copies_needed(device, moved))]

        def peer_runs(each: Call) -> list[timing.Run] | None:
            return list(map(_peer, calls)) if _agree(ours, _peer(each)()) else None

        ((_, peers),) = confirmed(row, [(PEER, call)], peer_runs)
        runs = [functools.partial(call.suite.function, **each.arguments) for each in calls]
        row.seconds, row.peers[PEER] = timing.race(device, [timing.loop(device, x) for x in (runs, peers)])
    row.ceiling_share = moved / ceilings.copy_bytes_per_second / row.seconds
    return row
