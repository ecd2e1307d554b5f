"""Rows of `latent_attention`: decode at DeepSeek-V3's 128 heads, and at the 16 that one of 8 ranks has."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from truewarp import ops
from truewarp.bench import timing
from truewarp.bench.operators import confirmed
from truewarp.bench.peers.from_flashinfer import flashinfer, workspace
from truewarp.bench.results import Ceilings, Row
from truewarp.bench.workloads import Workload, bytes_moved
from truewarp.ops.latent.reference import CACHE_WIDTH, LATENT_WIDTH, ROTARY_WIDTH
from truewarp.ops.verification.suite import Call
from truewarp.ops.verification.views import tensors_in

PEER, IN_BF16 = "FlashInfer", "our bf16"
HEADS, BATCHES, KEYS = (16, 128), (1, 8, 32, 128), (4096, 32768)
_PAGE_SIZE = 64


def _decode(heads: int, batch: int, keys: int, format: str | None = None) -> Workload:
    shape = f"{heads} heads, decode {batch}x{keys}" + (f" {format}" if format else "")
    sizes = {"requests": [(1, keys)] * batch, "heads": heads, "page_size": _PAGE_SIZE, "format": format}
    return Workload("latent_attention", shape, sizes | {"max_seqlen_k": keys, "return_lse": False})


def in_bf16() -> Iterator[Workload]:
    return itertools.starmap(_decode, itertools.product(HEADS, BATCHES, KEYS))


def workloads() -> Iterator[Workload]:
    yield from in_bf16()
    yield from (_decode(heads, 128, 4096, format) for heads in HEADS for format in ("fp8", "int8"))


def _on_flashinfer(backend: str, calls: Sequence[Call]) -> list[timing.Run]:
    """The copies of a call share one plan, as the layers of a model do."""
    first = calls[0]
    offsets, lengths, q = first["cu_seqlens_q"], first["kv_lengths"], first["q"]
    pages = first["page_table"][:, : first["max_seqlen_k"] // _PAGE_SIZE]
    wrapper = flashinfer().mla.BatchMLAPagedAttentionWrapper(workspace(q.device), backend=backend)
    sizes = (q.shape[1], LATENT_WIDTH, ROTARY_WIDTH, _PAGE_SIZE)
    wrapper.plan(
        offsets,
        offsets * pages.shape[1],
        pages.flatten(),
        lengths,
        *sizes,
        False,
        first["scale"],
        q.dtype,
        q.dtype,
    )

    def parts(rows: Tensor) -> tuple[Tensor, ...]:
        return rows.split([LATENT_WIDTH, ROTARY_WIDTH], -1)

    return [functools.partial(wrapper.run, *parts(call["q"]), *parts(call["cache"])) for call in calls]


def _own(calls: Sequence[Call]) -> list[timing.Run]:
    return [functools.partial(ops.latent_attention, **call.arguments) for call in calls]


def _dequantized(calls: Sequence[Call]) -> list[timing.Run]:
    return _own([call.replace(cache=ops.dequantize(call["cache"])) for call in calls])


def _peers(call: Call) -> list[tuple[str, Any]]:
    if isinstance(call["cache"], ops.Quantized):
        return [(IN_BF16, _dequantized)]
    backends = ("fa2", "fa3") if torch.cuda.get_device_capability(call.draw.device)[0] == 9 else ("fa2",)
    return [(PEER, functools.partial(_on_flashinfer, backend)) for backend in backends]


def measure(workload: Workload, device: torch.device, ceilings: Ceilings) -> Row:
    row = Row(workload.operator, workload.shape)
    with timing.measuring(device):
        call = workload.call(device)
        (ours,) = call.invoke()
        moved = bytes_moved(call.replace(cache=None), (ours, *tensors_in(call["cache"])))
        copies = timing.copies_needed(device, moved)
        calls = [call, *(call.map(torch.clone, ("q", "cache")) for _ in range(copies - 1))]

        def prepare(peer: Any) -> timing.Loop | None:
            runs = peer(calls)
            close = (runs[0]() - ours).float().norm(dim=-1) <= 2**-6 * ours.float().norm(dim=-1)
            return timing.loop(device, runs) if close.all() else None

        names, loops = zip(*confirmed(row, _peers(call), prepare), strict=True)
        row.seconds, *seconds = timing.race(device, [timing.loop(device, _own(calls)), *loops])
        row.peers[names[0]] = min(seconds)
    flops = 2 * ours.shape[0] * ours.shape[1] * call["max_seqlen_k"] * (CACHE_WIDTH + LATENT_WIDTH)
    floor = max(moved / ceilings.copy_bytes_per_second, flops / ceilings.matmul_flops)
    row.ceiling_share = floor / row.seconds
    return row
