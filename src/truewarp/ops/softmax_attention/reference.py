import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truewarp.ops.precision import widen
from truewarp.ops.query_blocks import in_blocks, queries_at_once
from truewarp.ops.softmax_attention.masks import Masks


def _seen(rows: slice, queries: int, keys: int, causal: bool, masks: Masks, device: torch.device) -> Tensor:
    """Return which of a request's keys some of its queries see, [rows, keys]. `masks` is the request's."""
    prefix, position = keys - queries, torch.arange(keys, device=device)
    own = prefix + torch.arange(queries, device=device)[:, None]
    seen = (position <= own[rows]) | (not causal)
    if masks.parents is not None:
        parents = [min(parent, node - 1) for node, parent in enumerate(masks.parents.tolist())]
        depths: list[int] = []
        for parent in parents:
            depths.append(0 if parent < 0 else depths[parent] + 1)
        for row, node in enumerate(range(queries)[rows]):
            path = [node]
            while parents[path[-1]] >= 0:
                path.append(parents[path[-1]])
            seen[row] &= (position < prefix) | torch.isin(position - prefix, position.new_tensor(path))
        own = prefix + position.new_tensor(depths)[:, None]
        position = torch.cat([position[: max(prefix, 0)], own[max(-prefix, 0) :, 0]])
        seen &= position >= 0
    if masks.window:
        seen &= position > own[rows] - masks.window
    if masks.key_ranges is not None:
        seen &= (position >= masks.key_ranges[rows, :1]) & (position < masks.key_ranges[rows, 1:])
    return seen


def logits(products: Tensor, seen: Tensor, scale: float, masks: Masks) -> Tensor:
    """Turn products [heads, queries, keys] into what the softmax takes. A sink comes after the keys."""
    scores = products * scale
    if masks.soft_cap:
        scores = masks.soft_cap * torch.tanh(scores / masks.soft_cap)
    scores = scores.masked_fill(~seen, -torch.inf)
    if masks.sinks is None:
        return scores
    return torch.cat([scores, masks.sinks[:, None, None].expand(-1, len(seen), 1)], -1)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, seen: Tensor, scale: float, masks: Masks, *, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Attend with queries that all see a key. `k` and `v` have been widened from `dtype`."""
    groups = (k.shape[1], -1)
    products = torch.einsum("qhgd,khd->hgqk", widen(q).unflatten(1, groups), k)
    scores = logits(products.flatten(0, 1), seen, scale, masks)
    weights = widen(scores.softmax(-1)[..., : len(k)].to(dtype))
    out = torch.einsum("hgqk,khd->qhgd", weights.unflatten(0, groups), v)
    return out.flatten(1, 2).to(q.dtype), scores.logsumexp(-1).T


def _unseeing(q: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the results of queries that see no key."""
    lse = torch.full_like(widen(q[..., 0]), -torch.inf)
    return torch.zeros_like(q), lse if sinks is None else sinks.to(lse.dtype).repeat(len(q), 1)


def _keys(stored: Tensor, extents: list[int], page_table: Tensor | None, request: int) -> Tensor:
    if page_table is None:
        return stored[max(extents[request], 0) : max(extents[request + 1], 0)]
    length = max(extents[request], 0)
    pages = page_table[request, : -(-length // stored.shape[1])].clamp(0, len(stored) - 1)
    return stored[pages].flatten(0, 1)[:length]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    key_extents: Tensor,
    page_table: Tensor | None,
    causal: bool,
    scale: float,
    _max_seqlen_q: int = 0,
    _max_seqlen_k: int = 0,
    *options: Any,
    attend: Callable[..., tuple[Tensor, Tensor]] | None = None,
) -> tuple[Tensor, Tensor]:
    masks = Masks(*options)
    attend = attend or functools.partial(_attend, dtype=v.dtype)

    def block(queries: int, rows: slice, q: Tensor, k: Tensor, v: Tensor, *own: Any) -> tuple[Tensor, Tensor]:
        its_masks = Masks(masks.window, masks.soft_cap, *own)
        out, lse = _unseeing(q, its_masks.sinks)
        seen = _seen(rows, queries, len(k), causal, its_masks, q.device)
        if len(seeing := seen.any(1).nonzero()[:, 0]):
            out[seeing], lse[seeing] = attend(q[seeing], k, v, seen[seeing], scale, its_masks)
        return out, lse

    out, lse = _unseeing(q, masks.sinks)
    offsets, extents = cu_seqlens_q.clamp(0, len(q)).tolist(), key_extents.tolist()
    for request in range(len(offsets) - 1):
        # Widened here, so that the blocks' gradients are summed before they are rounded.
        keys, values = (widen(_keys(stored, extents, page_table, request)) for stored in (k, v))
        start, end = offsets[request : request + 2]
        if start >= end or not len(keys):
            continue
        own = (None if x is None else x[start:end] for x in (masks.key_ranges, masks.parents))
        size, each = queries_at_once(q.shape[1], len(keys)), functools.partial(block, end - start)
        out[start:end], lse[start:end] = in_blocks(each, size, q[start:end], keys, values, masks.sinks, *own)
    return out, lse


def repeat_prompts(k: Tensor, v: Tensor, cu_seqlens_k: Tensor, cu_prompts: Tensor) -> tuple[Tensor, ...]:
    """Return the keys, values and offsets of the call in which each request has a copy of its prompt's."""
    own = [slice(*span) for span in itertools.pairwise(cu_seqlens_k.clamp(0, len(k)).tolist())]
    spans = [[span] for span in own]
    for prompt, end in itertools.pairwise(cu_prompts.clamp(0, len(own)).tolist()):
        for request in range(prompt + 1, end):
            spans[request] = [own[prompt], own[request]]
    lengths = [sum(len(k[span]) for span in request) for request in spans]
    k, v = (torch.cat([x[:0], *(x[span] for request in spans for span in request)]) for x in (k, v))
    return k, v, torch.tensor([0, *itertools.accumulate(lengths)], device=k.device)


def shared_prompt_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, cu_prompts: Tensor,
    *rest: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    k, v, cu_seqlens_k = repeat_prompts(k, v, cu_seqlens_k, cu_prompts)
    return attention(q, k, v, cu_seqlens_q, cu_seqlens_k, None, *rest)
