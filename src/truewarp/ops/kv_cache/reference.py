from torch import Tensor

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
