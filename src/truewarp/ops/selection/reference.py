import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from truewarp.ops.latent.reference import LATENT_WIDTH
from truewarp.ops.precision import widen
from truewarp.ops.quantization import Quantized, dequantize
from truewarp.ops.query_blocks import in_blocks, queries_at_once


def top_k(scores: Tensor, lengths: Tensor | None, k: int) -> Tensor:
    width = scores.shape[-1]
    eligible = scores > -torch.inf
    if lengths is not None:
        eligible &= torch.arange(width, device=scores.device) < lengths[..., None]
    # A sort may tell -0 from 0, so adding zero leaves only the second.
    best = (scores + 0.0).where(eligible, -torch.inf).argsort(dim=-1, descending=True, stable=True)[..., :k]
    columns = best.where(eligible.gather(-1, best), width).sort().values
    return functional.pad(columns.where(columns < width, -1), (0, k - columns.shape[-1]), value=-1).int()


def assemble(format: str, block: int, dtype: torch.dtype, values: Any, scales: Any, zeros: Any) -> Any:
    """Return the cache whose parts these are, or None if there is none."""
    if not format or values is None:
        return values
    return Quantized(format, dtype, values, scales, zeros=zeros, block=(1, block))


def keys_seen(
    tokens: int, cu_seqlens_q: Tensor, kv_lengths: Tensor, capacity: int, causal: bool
) -> tuple[Tensor, Tensor]:
    """Return each token's request, and how many keys it sees. A token of no request sees none."""
    owners, seen = torch.zeros(2, tokens, dtype=torch.int64, device=kv_lengths.device)
    spans = itertools.pairwise(cu_seqlens_q.clamp(0, tokens).tolist())
    for request, ((start, end), keys) in enumerate(
        zip(spans, kv_lengths.clamp(0, capacity).tolist(), strict=True)
    ):
        later = torch.arange(max(end - start, 0), device=seen.device).flip(0)
        owners[start:end], seen[start:end] = request, (keys - later * causal).clamp(min=0)
    return owners, seen


def products(q: Tensor, keys: Tensor) -> Tensor:
    return widen(q).contiguous() @ widen(keys).contiguous().mT


def _attend(q: Tensor, keys: Tensor, values: Tensor, seen: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """`seen` is [queries, kv_heads or 1, keys]."""
    groups = q.unflatten(1, (keys.shape[1], -1)).transpose(0, 1)
    scores = products(groups.flatten(1, 2), keys.transpose(0, 1)).unflatten(1, groups.shape[1:3]) * scale
    seen = seen.transpose(0, 1)[:, :, None]
    # Zeros stand in for the scores of a query that sees nothing, and keep its gradients finite.
    is_empty = ~seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen, -torch.inf).masked_fill(is_empty, 0)
    weights = widen(scores.softmax(-1).masked_fill(is_empty, 0).to(q.dtype))
    out = torch.einsum("hqgk,khd->qhgd", weights, widen(values))
    lse = scores.logsumexp(-1).masked_fill(is_empty[..., 0], -torch.inf).transpose(0, 1)
    return out.flatten(1, 2).to(q.dtype), lse.flatten(1)


def sparse_attention(
    q: Tensor, cu_seqlens_q: Tensor, kv_lengths: Tensor, page_table: Tensor, chosen: Tensor, block: int,
    causal: bool, scale: float, format: str, scale_block: int, *stored: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    k, v = (assemble(format, scale_block, q.dtype, *parts) for parts in (stored[:3], stored[3:]))
    k, v = (dequantize(cache) if isinstance(cache, Quantized) else cache for cache in (k, v))
    if v is None:
        k, v = k[:, :, None], k[:, :, None, :LATENT_WIDTH]
    out, lse = torch.zeros_like(q[..., : v.shape[-1]]), torch.full_like(widen(q[..., 0]), -torch.inf)
    owners, counts = keys_seen(len(q), cu_seqlens_q, kv_lengths, page_table.shape[1] * k.shape[1], causal)

    def attend(
        rows: slice, q: Tensor, keys: Tensor, values: Tensor, chosen: Tensor, counts: Tensor
    ) -> tuple[Tensor, Tensor]:
        positions = torch.arange(len(keys), device=q.device)
        # Choices that name no block all mark a spare one at the end.
        spare, choices = len(positions) // block + 1, chosen[rows].long()
        marked = choices.new_zeros((*choices.shape[:2], spare + 1), dtype=torch.bool)
        marked.scatter_(2, choices.where((choices >= 0) & (choices < spare), spare), True)
        seen = marked[..., positions // block] & (positions < counts[rows, None, None])
        return _attend(q, keys, values, seen, scale)

    for request in range(len(page_table)):
        if not len(rows := ((owners == request) & (counts > 0)).nonzero()[:, 0]):
            continue
        positions = torch.arange(max(counts[rows].tolist()), device=q.device)
        places = page_table[request, positions // k.shape[1]].clamp(0, len(k) - 1), positions % k.shape[1]
        size = queries_at_once(q.shape[1], len(positions))
        out[rows], lse[rows] = in_blocks(
            attend, size, q[rows], k[places], v[places], chosen[rows], counts[rows]
        )
    return out, lse
