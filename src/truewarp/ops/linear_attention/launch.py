"""Launches the chunked form's two passes."""

import torch
from torch import Tensor

from truewarp.ops import gpu, native
from truewarp.ops.linear_attention.kernel import FACTORS, MATRICES, scan_kernel, solve_kernel
from truewarp.ops.linear_attention.reference import CHUNK

# The rows of a state that one Triton program carries.
_ROWS = 64


def _with_adjacent_heads(x: Tensor) -> Tensor:
    """Return `x` or a copy, in the one layout that the kernels are compiled for."""
    stride = x.stride(0)
    adjacent = x.stride(2) == 1 and (x.shape[1] == 1 or x.stride(1) == x.shape[2])
    # Offsets within a chunk have 32 bits.
    if adjacent and stride % 16 == 0 and x.data_ptr() % 16 == 0 and stride * CHUNK < 2**31:
        return x
    return x.new_empty(x.shape).copy_(x)


def chunked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    slots: Tensor,
    cu_seqlens: Tensor,
    normalize: bool,
    scale: float,
    out: Tensor,
    states: Tensor,
) -> None:
    (tokens, heads, value_dim), (_, key_heads, key_dim), requests = v.shape, q.shape, len(slots)
    if tokens == 0 or requests == 0:
        return
    q, k, v, target = map(_with_adjacent_heads, (q, k, v, out))
    log_decay, slots, cu_seqlens = log_decay.contiguous(), slots.contiguous(), cu_seqlens.contiguous()
    # The compiler may not fuse a multiply with an add, which it could do differently for other strides.
    common = {"tokens": tokens, "heads": heads, "group": heads // key_heads, "scale": scale}
    common |= {"KEY_DIM": key_dim, "enable_fp_fusion": False}
    strides = [x.stride(0) for x in (q, k, v, target)]

    matrices = factors = None
    if beta is not None:
        entries = (tokens // CHUNK + requests) * heads
        matrices = q.new_empty(entries, MATRICES.value, CHUNK, CHUNK)
        factors = q.new_empty(entries, FACTORS.value, CHUNK, dtype=torch.float32)
        solved = (q, k, log_decay, beta.contiguous(), cu_seqlens, matrices, factors)
        solve_kernel[(entries,)](*solved, *strides[:2], requests=requests, NORMALIZE=normalize, **common)

    scanned = (q, k, v, log_decay, slots, cu_seqlens, matrices, factors, target, states)
    hopper_scan = gpu.describe(q.device).is_hopper and native.hopper_kernel(
        "hopper_scan", q.device, "recurrent"
    )
    if hopper_scan:
        hopper_scan(*scanned, scale)
    else:
        sizes = {"slot_count": len(states), "VALUE_DIM": value_dim, "ROWS": _ROWS}
        grid = (requests * heads * value_dim // _ROWS,)
        scan_kernel[grid](*scanned, *strides, states.stride(), **sizes, **common, num_stages=2)
    if target is not out:
        out.copy_(target)
