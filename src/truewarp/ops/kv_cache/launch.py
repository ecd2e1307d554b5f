import torch
from torch import Tensor

from truewarp.ops import rms_norm, rope, write_kv


@torch.no_grad()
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
        q, k = rms_norm((q, k), (q_weight, k_weight), eps)
    k = rope(q, k, positions, cos_sin, interleaved=interleaved, out=(q_out, torch.empty_like(k)))[1]
    write_kv(k, v, k_cache, v_cache, slots)
