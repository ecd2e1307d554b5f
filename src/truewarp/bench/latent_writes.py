"""Rows of the latent cache's two writes."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from truewarp import ops
from truewarp.bench import timing
from truewarp.bench.operators import confirmed
from truewarp.bench.results import Ceilings, Row
from truewarp.bench.workloads import Workload, another
from truewarp.ops.latent.reference import CACHE_WIDTH, LATENT_WIDTH, ROTARY_WIDTH
from truewarp.ops.verification.invariance import difference
from truewarp.ops.verification.suite import Call, Outputs

_DEEPSEEK_V4_HEADS = 64


def workloads() -> Iterator[Workload]:
    for rows in (16, 8192):
        yield Workload("write_latent", f"{rows} rows", {"rows": rows})
        sizes = {"rows": rows, "heads": _DEEPSEEK_V4_HEADS}
        yield Workload("rope_write_latent", f"{_DEEPSEEK_V4_HEADS} heads, {rows} rows", sizes)


def _by_torch(call: Call) -> Outputs:
    rows = torch.cat([call["latent"], call["rotary"]], 1)
    call["cache"].view(-1, CACHE_WIDTH).index_copy_(0, call["slots"], rows)
    return (call["cache"],)


def _in_parts(call: Call, ones: Tensor) -> Outputs:
    q, k = ops.rms_norm(call["q"], ones), call["latent"][:, None].clone()
    tails = q[..., -ROTARY_WIDTH:], k[..., -ROTARY_WIDTH:]
    ops.rope(*tails, call["positions"], call["cos_sin"], interleaved=True, out=tails)
    ops.write_latent(k[:, 0], torch.zeros_like(tails[1][:, 0]), call["cache"], call["slots"])
    return torch.nn.functional.pad(q, (0, ROTARY_WIDTH)), call["cache"]


def measure(workload: Workload, device: torch.device, ceilings: Ceilings) -> Row:
    row = Row(workload.operator, workload.shape)
    with timing.measuring(device):
        call = workload.call(device)
        ours = call()
        in_parts = functools.partial(_in_parts, ones=call["latent"].new_ones(LATENT_WIDTH))
        name, peer = ("our unfused parts", in_parts) if "q" in call.arguments else ("torch", _by_torch)
        confirmed(row, [(name, peer)], lambda run: None if difference(run(call.fresh()), ours) else run)
        read = sum(call[part].nbytes for part in ("q", "latent", "rotary") if part in call.arguments)
        stored = len(call["slots"]) * CACHE_WIDTH * call["cache"].itemsize
        moved = read + stored + sum(output.nbytes for output in ours[:-1])
        calls = [call, *(another(call) for _ in range(timing.copies_needed(device, moved) - 1))]
        loops = [
            timing.loop(device, [functools.partial(run, each) for each in calls])
            for run in (Call.invoke, peer)
        ]
        row.seconds, row.peers[name] = timing.race(device, loops)
    row.ceiling_share = moved / ceilings.copy_bytes_per_second / row.seconds
    return row
