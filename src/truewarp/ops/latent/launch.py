"""Sends latent attention to the Hopper kernel or the Triton one. Only the device decides between them."""

import math

import torch
from torch import Tensor

from truewarp.ops import gpu, native
from truewarp.ops.gpu import ceil_div
from truewarp.ops.latent.kernel import ROWS, latent_kernel
from truewarp.ops.latent.reference import LATENT_WIDTH
from truewarp.ops.softmax_attention.kernel import join_kernel
from truewarp.ops.softmax_attention.schedule import WORKSPACE_LIMIT

# Positions are 32-bit in the kernels, with room for the end of the last segment. Offsets are 64-bit.
_MAX_POSITIONS = 2**31 - 8192
_HOPPER_ROWS, _HOPPER_RECORD = 64, LATENT_WIDTH + 8


def _in_whole_vectors(rows: Tensor) -> bool:
    tokens, heads, channels = rows.stride()
    return channels == 1 and not (rows.data_ptr() % 16 or tokens % 8 or heads % 8)


def _most_parts(rows: int, record: int, wanted: int) -> int:
    """Any number of parts gives the same bits."""
    return max(min(wanted, WORKSPACE_LIMIT // (4 * rows * record)), 1)


def _workspace(q: Tensor, shape: tuple[int, ...], parts: int) -> tuple[Tensor | None, Tensor | None]:
    if parts == 1:
        return None, None
    return q.new_empty(shape, dtype=torch.float32), q.new_empty(q.shape[0], dtype=torch.int32)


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
    max_seqlen_k: int,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    tokens, heads, _ = q.shape
    rows, requests, key_capacity = tokens * heads, kv_lengths.shape[0], cache.shape[1] * page_table.shape[1]
    if not rows:
        return
    if max(rows, key_capacity) > _MAX_POSITIONS:
        raise ValueError(
            f"latent_attention takes at most {_MAX_POSITIONS} keys, and as many tokens times heads"
        )
    device, scale = gpu.describe(q.device), scale / math.log(2)
    keys = min(max_seqlen_k or key_capacity, key_capacity)

    hopper_kernel = device.is_hopper and native.hopper_kernel(
        "hopper_latent_attention", q.device, "attention"
    )
    if hopper_kernel:
        tiles = max(ceil_div(rows, _HOPPER_ROWS), min(requests, tokens))
        segments = min(ceil_div(keys, 512), ceil_div(keys, 1024) + 4)  # See hopper/segments.cuh.
        # A prefill has row tiles enough. Otherwise the kernel decides from the lengths which parts to use.
        is_prefill = rows >= 4 * _HOPPER_ROWS * device.multiprocessors
        parts = 1 if is_prefill else _most_parts(rows, _HOPPER_RECORD, segments)
        blocks = min(tiles * parts, device.multiprocessors)
        parked = q.new_empty((blocks, _HOPPER_ROWS, LATENT_WIDTH), dtype=torch.float32)
        ticket = q.new_empty(1, dtype=torch.int32) if tiles * parts > blocks else None
        aligned_q = q if _in_whole_vectors(q) else q.clone(memory_format=torch.contiguous_format)
        aligned_out = out if _in_whole_vectors(out) else out.new_empty(out.shape)
        hopper_kernel(
            aligned_q, cache, scales, block, cu_seqlens_q, kv_lengths, page_table, causal, scale,
            parked, *_workspace(q, (parts, tokens, heads, _HOPPER_RECORD), parts), ticket, aligned_out, lse,
        )  # fmt: skip
        if aligned_out is not out:
            out.copy_(aligned_out)
        return

    tiles, record = rows // ROWS.value + requests + 2, LATENT_WIDTH + 4
    parts = _most_parts(rows, record, min(ceil_div(keys, 256), ceil_div(keys, 1024) + 2))
    parts = parts if tiles < 4 * device.multiprocessors else 1
    partials, parts_used = _workspace(q, (tokens, heads, parts, record), parts)
    page_table = page_table if page_table.stride(1) == 1 else page_table.contiguous()
    latent_kernel[(tiles, parts)](
        q, cache.view(torch.uint8) if cache.dtype == torch.float8_e4m3fn else cache, scales,
        cu_seqlens_q.contiguous(), kv_lengths.contiguous(), page_table, partials, parts_used, out, lse,
        q.stride(), cache.stride(), None if scales is None else scales.stride(), out.stride(),
        page_table.stride(0), tokens, requests, key_capacity, cache.shape[0] - 1, parts, scale,
        heads, cache.shape[1], block, causal,
        num_warps=4, num_stages=1, enable_fp_fusion=False,
    )  # fmt: skip
    if parts > 1:
        join_kernel[(rows,)](
            partials, parts_used, out, lse, out.stride(), parts, heads, LATENT_WIDTH, LATENT_WIDTH,
            num_warps=4, enable_fp_fusion=False,
        )  # fmt: skip
