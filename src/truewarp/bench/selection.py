"""Rows of `top_k` and `sparse_attention`."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from truewarp import ops
from truewarp.bench import timing
from truewarp.bench.operators import confirmed
from truewarp.bench.results import Ceilings, Row
from truewarp.bench.workloads import Workload, counted
from truewarp.models.synthetic import QWEN3_8B
from truewarp.ops.verification.suite import Draw

TOP_K_PEERS, DENSE = ("torch.topk", "torch.topk, unsorted"), "our dense"
_KEPT, _PAGE_SIZE = 2048, 16
_MOST_COPIES = 128


def _top_k(rows: int, width: int, dtype: torch.dtype) -> Workload:
    shape = f"{_KEPT} of {width}, {counted(rows)}, {'fp32' if dtype == torch.float32 else 'bf16'}"
    return Workload("top_k", shape, {"rows": rows, "width": width, "k": _KEPT, "ragged": False}, dtype)


def _decode(batch: int, block: int, by_head: bool) -> Workload:
    keys, unit = 65536, f"blocks of {block}" if block > 1 else "tokens"
    shape = f"Qwen3-8B decode {batch}x{keys}, {_KEPT} keys as {unit}{' by head' * by_head}"
    return Workload(
        "sparse_attention", shape, {"batch": batch, "keys": keys, "block": block, "by_head": by_head}
    )


JUDGED_TOP_K = [_top_k(64, 131072, dtype) for dtype in (torch.float32, torch.bfloat16)]
JUDGED_DECODES = [_decode(16, *kind) for kind in ((1, False), (1, True), (128, True))]


def workloads() -> Iterator[Workload]:
    yield from JUDGED_TOP_K
    yield from (
        _top_k(rows, width, torch.float32) for rows, width in ((1, 131072), (16, 65536), (2048, 8192))
    )
    yield from JUDGED_DECODES
    yield from (_decode(1, *kind) for kind in ((1, False), (128, True)))


def _measure_top_k(workload: Workload, row: Row, device: torch.device) -> int:
    call = workload.call(device)
    scores, k = call["scores"], call["k"]
    columns = ops.top_k(scores, k)
    moved = scores.nbytes + columns.nbytes
    copies = [scores.clone() for _ in range(min(timing.copies_needed(device, moved), _MOST_COPIES))]
    peers: dict[str, list[timing.Run]] = {
        name: [functools.partial(torch.topk, each, k, sorted=ordered) for each in copies]
        for name, ordered in zip(TOP_K_PEERS, (True, False), strict=True)
    }
    # torch breaks ties as it likes, so the scores are compared and not their columns.
    best = scores.gather(1, columns.long()).sort().values
    firsts = [(name, runs[0]) for name, runs in peers.items()]
    confirmed(row, firsts, lambda run: run if torch.equal(run().values.sort().values, best) else None)
    own: list[timing.Run] = [functools.partial(ops.top_k, each, k) for each in copies]
    row.seconds, *others = timing.race(device, [timing.loop(device, runs) for runs in (own, *peers.values())])
    row.peers.update(zip(peers, others, strict=True))
    return moved


def _by_masking(dense: dict[str, Any], chosen: Tensor, block: int) -> Tensor:
    """The first request's result, from torch's own attention."""
    k, v = (
        dense[name][dense["page_table"][0]].flatten(0, 1).transpose(0, 1) for name in ("k_cache", "v_cache")
    )
    lists = chosen[0].long().expand(len(k), -1)
    mask = lists.new_zeros((len(k), k.shape[1] // block), dtype=torch.bool).scatter_(1, lists, True)
    mask = mask.repeat_interleave(block, 1)[:, None]
    q = dense["q"][0].unflatten(0, (len(k), -1))
    return functional.scaled_dot_product_attention(q[None], k[None], v[None], mask[None])[0].flatten(0, 1)


def _measure_decode(row: Row, device: torch.device, batch: int, keys: int, block: int, by_head: bool) -> int:
    draw, model, pages = Draw(device, torch.bfloat16), QWEN3_8B, batch * keys // _PAGE_SIZE
    dense: dict[str, Any] = {
        "q": draw.normal(batch, model.heads, model.head_dim),
        **{
            name: draw.normal(pages, _PAGE_SIZE, model.kv_heads, model.head_dim)
            for name in ("k_cache", "v_cache")
        },
        "cu_seqlens_q": torch.arange(batch + 1, dtype=torch.int32, device=device),
        "kv_lengths": torch.full((batch,), keys, dtype=torch.int32, device=device),
        "page_table": draw.permutation(pages).view(batch, -1).int(),
    }
    moved = 2 * dense["k_cache"].nbytes * _KEPT // keys
    # Successive calls choose different keys, so that none finds its own in the L2 cache.
    order = draw.integers(0, 2**40, batch, *[model.kv_heads] * by_head, keys // block).argsort()
    shares = itertools.islice(order.split(_KEPT // block, -1), timing.copies_needed(device, moved))
    choices = [share.sort().values.int() for share in shares]
    own = [functools.partial(ops.sparse_attention, **dense, chosen=each, block=block) for each in choices]

    ours = own[0]()[0].float()
    masked: timing.Run = functools.partial(_by_masking, dense, choices[0], block)
    confirmed(
        row, [("SDPA", masked)], lambda run: run if (run() - ours).norm() <= 2**-6 * ours.norm() else None
    )
    peer = [functools.partial(ops.paged_attention, **dense, max_seqlen_q=1)]
    row.seconds, row.peers[DENSE] = timing.race(device, [timing.loop(device, runs) for runs in (own, peer)])
    return moved


def measure(workload: Workload, device: torch.device, ceilings: Ceilings) -> Row:
    row = Row(workload.operator, workload.shape)
    with timing.measuring(device):
        if workload.operator == "top_k":
            moved = _measure_top_k(workload, row, device)
        else:
            moved = _measure_decode(row, device, **workload.parameters)
    row.ceiling_share = moved / ceilings.copy_bytes_per_second / row.seconds
    return row
