import itertools

import torch
from torch import Tensor

from truewarp.ops.precision import widen


def _attend(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Attend within one request, all of whose queries see a key."""
    grouped = widen(q).unflatten(1, (k.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, widen(k)) * scale
    if causal:
        future = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(len(k) - len(q) + 1)
        scores = scores.masked_fill(future, -torch.inf)
    out = torch.einsum("hgqk,khd->qhgd", widen(scores.softmax(-1).to(v.dtype)), widen(v))
    return out.flatten(1, 2).to(q.dtype), scores.logsumexp(-1).flatten(0, 1).T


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
    *_scheduling_hints: int,
) -> tuple[Tensor, Tensor]:
    out = torch.zeros_like(q)
    lse = torch.full_like(widen(q[..., 0]), -torch.inf)
    offsets, extents = cu_seqlens_q.clamp(0, len(q)).tolist(), key_extents.tolist()
    for request in range(len(offsets) - 1):
        keys, values = (_keys(stored, extents, page_table, request) for stored in (k, v))
        start, end = offsets[request : request + 2]
        if causal:
            start = max(start, end - len(keys))
        if start < end and len(keys):
            out[start:end], lse[start:end] = _attend(q[start:end], keys, values, causal, scale)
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
    causal: bool, scale: float, *_scheduling_hints: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    k, v, cu_seqlens_k = repeat_prompts(k, v, cu_seqlens_k, cu_prompts)
    return attention(q, k, v, cu_seqlens_q, cu_seqlens_k, None, causal, scale)
