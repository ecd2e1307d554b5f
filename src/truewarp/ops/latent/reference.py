import functools
import itertools

import torch
from torch import Tensor

from truewarp.ops.precision import widen
from truewarp.ops.quantization.reference import quantize
from truewarp.ops.query_blocks import in_blocks

LATENT_WIDTH, ROTARY_WIDTH = 512, 64
CACHE_WIDTH = LATENT_WIDTH + ROTARY_WIDTH
# Bounds the scores that are held at once.
_QUERIES_AT_ONCE = 64


def _history(cache: Tensor, scales: Tensor | None, block: int, pages: Tensor, length: int) -> Tensor:
    pages = pages[: -(-length // cache.shape[1])].clamp(0, len(cache) - 1)
    rows = cache[pages].flatten(0, 1)[:length]
    if scales is None:
        return rows
    steps = scales[pages].flatten(0, 1)[:length].repeat_interleave(block, 1)
    return rows.to(scales.dtype) * steps[:, :CACHE_WIDTH]


def products(q: Tensor, history: Tensor) -> Tensor:
    return widen(q).contiguous() @ widen(history).contiguous().T


def _attend(
    queries: int, causal: bool, scale: float, rows: slice, q: Tensor, history: Tensor
) -> tuple[Tensor, Tensor]:
    """Attend with some `rows` of a request's `queries`, all of which see a key."""
    if causal:
        history = history[: len(history) - (queries - rows.stop)]
    scores = products(q, history) * scale
    if causal:
        future = torch.ones_like(scores[:, 0], dtype=torch.bool).triu(len(history) - len(q) + 1)
        scores = scores.masked_fill(future[:, None], -torch.inf)
    out = widen(scores.softmax(-1).to(q.dtype)) @ widen(history[:, :LATENT_WIDTH])
    return out.to(q.dtype), scores.logsumexp(-1)


def latent_attention(
    q: Tensor,
    cache: Tensor,
    scales: Tensor | None,
    block: int,
    cu_seqlens_q: Tensor,
    kv_lengths: Tensor,
    page_table: Tensor,
    causal: bool,
    scale: float,
    *_scheduling_hints: int,
) -> tuple[Tensor, Tensor]:
    out = torch.zeros_like(q[..., :LATENT_WIDTH])
    lse = torch.full_like(widen(q[..., 0]), -torch.inf)
    spans = itertools.pairwise(cu_seqlens_q.clamp(0, len(q)).tolist())
    for (start, end), length, pages in zip(spans, kv_lengths.tolist(), page_table, strict=True):
        history = _history(cache, scales, block, pages, max(length, 0)).to(q.dtype)
        first = max(start, end - len(history)) if causal else start
        if len(history) and first < end:
            attend = functools.partial(_attend, end - first, causal, scale)
            out[first:end], lse[first:end] = in_blocks(attend, _QUERIES_AT_ONCE, q[first:end], history)
    return out, lse


def write_latent(
    latent: Tensor, rotary: Tensor, slots: Tensor, block: int, cache: Tensor, scales: Tensor | None
) -> None:
    pages, page_size = cache.shape[:2]
    kept = (slots >= 0) & (slots < pages * page_size)
    places, rows = (slots[kept] // page_size, slots[kept] % page_size), torch.cat([latent, rotary], 1)[kept]
    if scales is None:
        cache[places] = rows
        return
    format = "int8" if cache.dtype == torch.int8 else "fp8"
    codes, steps, _, _ = quantize(rows, format, 1, block, None, None, False, False, False, None)
    assert steps is not None
    cache[places], scales[places] = codes, steps
