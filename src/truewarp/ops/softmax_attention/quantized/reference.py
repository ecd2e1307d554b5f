from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from truewarp.ops.kv_cache.formats import decode, encode
from truewarp.ops.precision import widen
from truewarp.ops.softmax_attention import reference
from truewarp.ops.softmax_attention.masks import Masks
from truewarp.ops.softmax_attention.quantized.coding import WEIGHT_RUN, Coding, split


def decode_used_pages(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, kv_lengths: Tensor, page_table: Tensor, *rest: Any
) -> tuple[Any, ...]:
    """Return the inputs of plain attention on a decoded copy of the pages that some request reads."""
    options, coding = split(rest)
    k, v, page_table, coding = _used_pages(k, v, kv_lengths, page_table, coding)
    k = decode(k, coding.k_scales, coding.k_zeros, q.dtype)
    v = decode(v, coding.v_scales, coding.v_zeros, q.dtype)
    return q, k, v, cu_seqlens_q, kv_lengths, page_table, *options


def _used_pages(
    k: Tensor, v: Tensor, kv_lengths: Tensor, page_table: Tensor, coding: Coding
) -> tuple[Any, ...]:
    starts = torch.arange(page_table.shape[1], device=k.device) * k.shape[1]
    used = page_table.clamp(0, len(k) - 1).where(starts < kv_lengths[:, None], 0)
    # With page 0 always among them, the copy is never empty.
    pages, places = functional.pad(used.flatten(), (0, 1)).unique(return_inverse=True)
    parts = [part[pages] if isinstance(part, Tensor) else part for part in coding]
    return k[pages], v[pages], places[:-1].view(page_table.shape), Coding(*parts)  # type: ignore[arg-type]


def _through_int8(x: Tensor) -> Tensor:
    return decode(*encode(x, "int8"), widen(x).dtype)


def _attend_in_int8(
    q: Tensor, k: Tensor, v: Tensor, seen: Tensor, scale: float, masks: Masks
) -> tuple[Tensor, Tensor]:
    """`v` is codes, with their scale as one more channel. It moves to the weights, which are then rounded."""
    groups = (k.shape[1], -1)
    products = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, groups), k)
    scores = reference.logits(products.flatten(0, 1), seen, scale, masks)
    weights = scores.softmax(-1)[..., : len(k)].unflatten(0, groups) * v[..., -1].T[:, None, None]
    # As with the rounding of weights to 16 bits, float64 stands for exact arithmetic.
    if q.dtype != torch.float64:
        runs = functional.pad(weights, (0, -len(k) % WEIGHT_RUN)).unflatten(-1, (-1, WEIGHT_RUN))
        weights = _through_int8(runs).flatten(-2)[..., : len(k)]
    return torch.einsum("hgqk,khd->qhgd", weights, v[..., :-1]).flatten(1, 2), scores.logsumexp(-1).T


def attention(*inputs: Any) -> tuple[Tensor, Tensor]:
    (q, k, v, cu_seqlens_q, kv_lengths, page_table, *options), coding = split(inputs)
    if not coding.int8_products:
        return reference.attention(*decode_used_pages(*inputs))
    k, v, page_table, coding = _used_pages(k, v, kv_lengths, page_table, coding)
    # An integer product is exact, so what goes into one is never rounded to 16 bits.
    wide = widen(q).dtype
    k, rest = decode(k, coding.k_scales, None, wide), (cu_seqlens_q, kv_lengths, page_table, *options)
    if coding.int8_products == "qk":
        out, lse = reference.attention(_through_int8(q), k, decode(v, coding.v_scales, None, q.dtype), *rest)
    else:
        v = torch.cat([v.to(wide), coding.v_scales], -1)
        out, lse = reference.attention(_through_int8(q), k, v, *rest, attend=_attend_in_int8)
    return out.to(q.dtype), lse
