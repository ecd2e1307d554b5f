from typing import Any

import torch
from torch import Tensor

from truewarp.ops.kv_cache.formats import encode, format_of
from truewarp.ops.normalization.reference import normalize
from truewarp.ops.rotary.reference import rope


def write_kv(k: Tensor, v: Tensor, slots: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    pages, page_size = k_cache.shape[:2]
    kept = (slots >= 0) & (slots < pages * page_size)
    for rows, cache in ((k, k_cache), (v, v_cache)):
        cache[slots[kept] // page_size, slots[kept] % page_size] = rows[kept]


def rope_write_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    slots: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    interleaved: bool,
    q_out: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
) -> None:
    if q_weight is not None and k_weight is not None:
        q, k = normalize(q, q_weight, eps, 0.0), normalize(k, k_weight, eps, 0.0)
    q, k = rope(q, k, positions, cos_sin, interleaved)
    write_kv(k, v, slots, k_cache, v_cache)
    q_out.copy_(q)


def write_quantized_kv(k: Tensor, v: Tensor, slots: Tensor, *caches: Any) -> None:
    """`caches` are the codes, scales and zeros of the keys, and then of the values."""
    parts = [encode(rows, format_of(caches[0])) for rows in (k, v)]
    for k_part, v_part, k_cache, v_cache in zip(*parts, caches[:3], caches[3:], strict=True):
        if k_part is not None and v_part is not None:
            # torch indexes no FP8 tensor on a CPU.
            plain = torch.uint8 if k_part.itemsize == 1 else k_part.dtype
            write_kv(k_part.view(plain), v_part.view(plain), slots, k_cache.view(plain), v_cache.view(plain))


def rope_write_quantized_kv(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, cos_sin: Tensor, slots: Tensor,
    q_weight: Tensor | None, k_weight: Tensor | None, eps: float, interleaved: bool,
    q_out: Tensor, *caches: Any,
) -> None:  # fmt: skip
    if q_weight is not None and k_weight is not None:
        q, k = normalize(q, q_weight, eps, 0.0), normalize(k, k_weight, eps, 0.0)
    q, k = rope(q, k, positions, cos_sin, interleaved)
    write_quantized_kv(k, v, slots, *caches)
    q_out.copy_(q)
