"""Sends attention to the Hopper kernels where they serve, and otherwise to the Triton ones.

The two differ in their bits, so only the device, the dtype, the head size and `int8_products` may decide.
"""

from typing import Any

import torch
from torch import Tensor

from truewarp.ops import gpu, native
from truewarp.ops.softmax_attention import schedule
from truewarp.ops.softmax_attention.kernel import attention_kernel, join_kernel
from truewarp.ops.softmax_attention.masks import Masks
from truewarp.ops.softmax_attention.quantized.coding import WEIGHT_RUN, Coding, split

# Positions are 32-bit in the kernels, with room for the end of the last segment. Offsets are 64-bit.
_MAX_POSITIONS = 2**31 - 4096
_MAX_HOPPER_HEAD_SIZE = 128


def _workspace(q: Tensor, shape: tuple[int, ...], parts: int) -> tuple[Tensor | None, Tensor | None]:
    """Return room for the parts' states, and for the number of parts that each token has."""
    if parts == 1:
        return None, None
    return q.new_empty(shape, dtype=torch.float32), q.new_empty(q.shape[0], dtype=torch.int32)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    key_extents: Tensor,
    page_table: Tensor | None,
    causal: bool,
    scale: float,
    max_seqlen_q: int,
    max_seqlen_k: int,
    window: int,
    soft_cap: float,
    sinks: Tensor | None,
    key_ranges: Tensor | None,
    parents: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    coding: Coding | None = None,
) -> None:
    tokens, heads, dim = q.shape
    if not tokens:
        return
    requests, kv_heads = cu_seqlens_q.shape[0] - 1, k.shape[-2]
    int8_products = coding.int8_products if coding else ""
    group, padded_dim = heads // kv_heads, schedule.pad_head(dim)
    key_capacity = k.shape[0] if page_table is None else k.shape[1] * page_table.shape[1]
    if max(tokens * group, key_capacity) > _MAX_POSITIONS:
        raise ValueError(f"attention takes at most {_MAX_POSITIONS} keys, and as many queries per KV head")
    device, masks = gpu.describe(q.device), Masks(window, soft_cap, sinks, key_ranges, parents)
    cap_scale, scale_in_bits = masks.scales(scale)
    queries, keys = (
        max_seqlen_q or tokens // max(requests, 1),
        min(max_seqlen_k or key_capacity, key_capacity),
    )
    if window:
        keys = min(keys, window + queries)
    record = max(padded_dim, 64) + 4
    sizes = schedule.Sizes(tokens, requests, kv_heads, group, queries, keys, record)

    hopper_kernel = device.is_hopper and native.hopper_kernel("hopper_attention", q.device)
    if hopper_kernel and q.dtype != torch.float32 and dim <= _MAX_HOPPER_HEAD_SIZE and not int8_products:
        spread = schedule.spread_on_hopper(sizes, device, trees=parents is not None, quantized=bool(coding))
        partials, parts_used = _workspace(q, (spread.parts, tokens, heads, record), spread.parts)
        ticket = q.new_empty(1, dtype=torch.int32) if spread.ticketed else None
        arguments = (
            q, k, v, cu_seqlens_q, key_extents, page_table, causal, scale_in_bits,
            spread.wide, spread.lead_keys, partials, parts_used, ticket, out, lse,
        )  # fmt: skip
        sinks = None if sinks is None else sinks.contiguous()
        if coding:
            coded_kernel = native.kernel("hopper_quantized_attention", q.device, "attention")
            coded_kernel(*coding[:4], *arguments, window, cap_scale, sinks, key_ranges, parents)
        elif masks.any:
            masked_kernel = native.kernel("hopper_masked_attention", q.device, "attention")
            masked_kernel(*arguments, window, cap_scale, sinks, key_ranges, parents)
        else:
            hopper_kernel(*arguments)
        return

    cu_seqlens_q, key_extents = cu_seqlens_q.contiguous(), key_extents.contiguous()
    if page_table is None:
        page_size, k_strides, v_strides = 0, (0, *k.stride()), (0, *v.stride())
    else:
        page_size, k_strides, v_strides = k.shape[1], k.stride(), v.stride()
        page_table = page_table if page_table.stride(1) == 1 else page_table.contiguous()
    tile = schedule.choose_tile(padded_dim, q.dtype, device)
    if int8_products:
        tile = schedule.Tile(64, WEIGHT_RUN, warps=4, stages=2)
    if k.dtype == torch.float8_e4m3fn:
        k, v = k.view(torch.uint8), v.view(torch.uint8)
    parts, workers = schedule.choose_split(sizes, tile, device)
    partials, parts_used = _workspace(q, (tokens, heads, parts, padded_dim + 4), parts)

    tiles = tokens * group // tile.rows + requests + 2
    attention_kernel[(tiles * kv_heads, workers)](
        q, k, v, cu_seqlens_q, key_extents, page_table, out, lse, partials, parts_used,
        q.stride(), k_strides, v_strides, out.stride(), 0 if page_table is None else page_table.stride(0),
        tokens, requests, key_capacity, k.shape[0] - 1, parts, scale_in_bits, *masks.for_triton(scale),
        coding.for_triton() if coding else (None,) * 4, int8_products,
        heads, group, dim, padded_dim, page_size, causal, tile.rows, tile.keys,
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=False,
    )  # fmt: skip
    if parts > 1:
        join_kernel[(tokens * heads,)](
            partials, parts_used, out, lse, out.stride(), parts, heads, dim, padded_dim,
            num_warps=1, enable_fp_fusion=False,
        )  # fmt: skip


def quantized_attention(*arguments: Any) -> None:
    inputs, coding = split(arguments[:-2])
    attention(*inputs, *arguments[-2:], coding=coding)  # type: ignore[misc]
