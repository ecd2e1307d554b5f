"""Runs sparse attention on the dense kernels, to which each list of choices is a request with one query.

The cache is viewed as short pages, one for each place where a run of chosen keys may start, and pages.cu
writes the table that names the chosen ones.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truewarp.ops import native
from truewarp.ops.latent import latent_attention
from truewarp.ops.selection.reference import assemble, keys_seen
from truewarp.ops.softmax_attention import paged_attention


def _as_runs(stored: Tensor, run: int, by_head: bool) -> tuple[Tensor, tuple[int, ...]]:
    """Return pages of `run` keys, and how many of them lie between old pages, runs and heads."""
    counts = (stored.shape[0], stored.shape[1] // run, stored.shape[2] if by_head else 1)
    strides = [stored.stride(0), stored.stride(1) * run, stored.stride(2)]
    strides = [stride if count > 1 else 0 for stride, count in zip(strides, counts, strict=True)]
    unit = math.gcd(*strides) or 1
    steps = tuple(stride // unit for stride in strides)
    pages = 1 + sum(step * (count - 1) for step, count in zip(steps, counts, strict=True))
    if pages >= 2**31:
        raise ValueError(f"a cache with strides {stored.stride()} has too many places where a key may start")
    rest = (1, stored.shape[3]) if by_head else stored.shape[2:]
    return stored.as_strided((pages, run, *rest), (unit, *stored.stride()[1:])), steps


def _list_pages(
    chosen: Tensor, cu_seqlens_q: Tensor, kv_lengths: Tensor, page_table: Tensor, block: int, causal: bool,
    cache_pages: int, page_size: int, run: int, steps: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Return the offsets, lengths and page table of the lists as requests."""
    tokens, heads, choices = chosen.shape
    lists, width = tokens * heads, choices * block // run
    if chosen.is_cuda:
        pages, lengths, offsets = (
            chosen.new_empty(shape, dtype=torch.int32) for shape in ((lists, width), lists, lists + 1)
        )
        native.kernel("chosen_pages", chosen.device, "attention")(
            chosen, cu_seqlens_q, kv_lengths, page_table, block, causal, cache_pages, page_size, run, *steps,
            pages, lengths, offsets,
        )  # fmt: skip
        return offsets, lengths, pages

    owners, seen = keys_seen(tokens, cu_seqlens_q, kv_lengths, page_table.shape[1] * page_size, causal)
    starts = chosen.long().clamp(-1, 2**31) * block
    sizes = (seen[:, None, None] - starts).clamp(0, block).where(starts >= 0, 0)
    lengths = (sizes == block).sum(2) * block + ((sizes % block).amax(2) if choices else 0)
    starts = starts.gather(2, sizes.argsort(dim=2, descending=True, stable=True))
    pages = torch.zeros(tokens, heads, width, dtype=torch.int64)
    if page_table.numel():
        keys = (starts[..., None] + torch.arange(0, block, run)).flatten(2)
        stored = page_table[owners[:, None, None], (keys // page_size).clamp(0, page_table.shape[1] - 1)]
        pages += stored.long().clamp(0, cache_pages - 1) * steps[0] + keys % page_size // run * steps[1]
        pages += torch.arange(heads)[:, None] * steps[2]
    return torch.arange(lists + 1), lengths.flatten(), pages.flatten(0, 1)


def attend(
    q: Tensor, cu_seqlens_q: Tensor, kv_lengths: Tensor, page_table: Tensor, chosen: Tensor, block: int,
    causal: bool, scale: float, format: str, scale_block: int, *tensors: Any,
) -> None:  # fmt: skip
    *stored, out, lse = tensors
    if not q.shape[0]:
        return
    (cache_pages, page_size), lists = stored[0].shape[:2], chosen.shape[1]
    run = math.gcd(block, page_size)
    views, steps = zip(
        *((x, None) if x is None else _as_runs(x, run, lists > 1) for x in stored), strict=True
    )
    if any(other not in (None, steps[0]) for other in steps):
        strides = " and ".join(str(x.stride()) for x in stored if x is not None)
        raise ValueError(f"k_cache and v_cache must be arranged alike in memory, but have strides {strides}")
    requests = _list_pages(
        chosen, cu_seqlens_q, kv_lengths, page_table, block, causal, cache_pages, page_size, run, steps[0]
    )

    k, v = (assemble(format, scale_block, q.dtype, *parts) for parts in (views[:3], views[3:]))
    queries = q.unflatten(1, (lists, -1)).flatten(0, 1)
    target = out.view(*queries.shape[:2], -1) if out.is_contiguous() else None
    options: dict[str, Any] = {"scale": scale, "return_lse": lse is not None, "out": target}
    if v is None:
        found = latent_attention(queries, k, *requests, **options)
    else:
        found = paged_attention(queries, k, v, *requests, max_seqlen_q=1, **options)
    if lse is not None:
        found, sums = found
        lse.copy_(sums.view_as(lse))
    if target is None:
        out.copy_(found.view(out.shape))
