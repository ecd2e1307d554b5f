import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truewarp.ops.precision import widen
from truewarp.ops.softmax_attention.masks import Masks


def _seen(tokens: slice, keys: int, causal: bool, masks: Masks, device: torch.device) -> Tensor:
    """Return which of a request's keys each of its queries sees, [queries, keys]."""
    queries = tokens.stop - tokens.start
    prefix, position = keys - queries, torch.arange(keys, device=device)
    own = prefix + torch.arange(queries, device=device)[:, None]
    seen = (position <= own) | (not causal)
    if masks.parents is not None:
        paths: list[list[int]] = []
        for node, parent in enumerate(masks.parents[tokens].tolist()):
            paths.append([*(paths[min(parent, node - 1)] if min(parent, node - 1) >= 0 else ()), node])
            seen[node] &= (position < prefix) | torch.isin(
                position - prefix, position.new_tensor(paths[node])
            )
        own = prefix + position.new_tensor([len(path) - 1 for path in paths])[:, None]
        position = torch.cat([position[: max(prefix, 0)], own[max(-prefix, 0) :, 0]])
        seen &= position >= 0
    if masks.window:
        seen &= position > own - masks.window
    if masks.key_ranges is not None:
        seen &= (position >= masks.key_ranges[tokens, :1]) & (position < masks.key_ranges[tokens, 1:])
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
    q: Tensor, k: Tensor, v: Tensor, seen: Tensor, scale: float, masks: Masks
) -> tuple[Tensor, Tensor]:
    """Attend within one request, all of whose queries see a key."""
    groups = (k.shape[1], -1)
    products = torch.einsum("qhgd,khd->hgqk", widen(q).unflatten(1, groups), widen(k))
    scores = logits(products.flatten(0, 1), seen, scale, masks)
    weights = widen(scores.softmax(-1)[..., : len(k)].to(v.dtype))
    out = torch.einsum("hgqk,khd->qhgd", weights.unflatten(0, groups), widen(v))
    return out.flatten(1, 2).to(q.dtype), scores.logsumexp(-1).T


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
    out = torch.zeros_like(q)
    lse = torch.full_like(widen(q[..., 0]), -torch.inf)
    if masks.sinks is not None:
        lse = masks.sinks.to(lse.dtype).repeat(len(q), 1)
    offsets, extents = cu_seqlens_q.clamp(0, len(q)).tolist(), key_extents.tolist()
    for request in range(len(offsets) - 1):
        keys, values = (_keys(stored, extents, page_table, request) for stored in (k, v))
        start, end = offsets[request : request + 2]
        if start >= end or not len(keys):
            continue
        seen = _seen(slice(start, end), len(keys), causal, masks, q.device)
        if len(rows := seen.any(1).nonzero()[:, 0]):
            out[start + rows], lse[start + rows] = (attend or _attend)(
                q[start + rows], keys, values, seen[rows], scale, masks
            )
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
