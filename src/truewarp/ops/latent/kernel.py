"""Latent attention on any GPU. Rows, segments and parts are those of softmax_attention/kernel.py."""

import triton
import triton.language as tl

from truewarp.ops.latent.reference import LATENT_WIDTH, ROTARY_WIDTH
from truewarp.ops.softmax_attention.quantized.kernel import _from_e4m3
from truewarp.ops.softmax_attention.ragged import load_index, locate
from truewarp.ops.softmax_attention.softmax import (
    absorb,
    empty_state,
    finish,
    fold,
    segment_count,
    segment_start,
)

# One tile for every batch and number of heads, so that sums have one order. It fits in 99 KB.
ROWS, KEYS = tl.constexpr(16), tl.constexpr(32)
LATENT, ROTARY = tl.constexpr(LATENT_WIDTH), tl.constexpr(ROTARY_WIDTH)


@triton.jit
def _load_columns(rows, stride, wanted, FIRST: tl.constexpr, WIDTH: tl.constexpr):
    channels = FIRST + tl.arange(0, WIDTH).to(tl.int64)
    return tl.load(rows[:, None] + channels[None, :] * stride, mask=wanted[:, None], other=0.0)


@triton.jit
def _load_keys(
    cache, strides, scales, scale_strides, page, slot, stored, dtype: tl.constexpr,
    BLOCK: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """FP8 codes come as uint8."""
    keys = _load_columns(cache + page * strides[0] + slot * strides[1], strides[2], stored, FIRST, WIDTH)
    if scales is not None:
        rows = scales + page * scale_strides[0] + slot * scale_strides[1]
        codes = _from_e4m3(keys) if keys.dtype == tl.uint8 else keys.to(tl.float32)
        blocks = (FIRST + tl.arange(0, WIDTH).to(tl.int64)) // BLOCK
        steps = tl.load(rows[:, None] + blocks[None, :] * scale_strides[2], mask=stored[:, None], other=0.0)
        keys = (codes * steps).to(dtype)
        # This move hides from Triton that it loaded bytes, for which it would reorder each product's terms.
        keys = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [keys], keys.dtype, False, 2)
    return keys


# Nothing that changes from batch to batch may cause a recompile.
@triton.jit(
    do_not_specialize=["tokens", "requests", "key_capacity", "table_stride", "last_page", "parts"],
    do_not_specialize_on_alignment=["cu_seqlens_q", "kv_lengths", "page_table"],
)
def latent_kernel(
    q, cache, scales, cu_seqlens_q, kv_lengths, page_table, partials, parts_used, out, lse,
    q_strides, strides, scale_strides, out_strides, table_stride,
    tokens, requests, key_capacity, last_page, parts, scale,
    HEADS: tl.constexpr, PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    """A program takes one part of one tile of rows. `partials` is None unless there are several parts."""
    # Late tiles see the most keys, so they start first.
    tile, part = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    request, first_token, query_count, first_row = locate(tile, cu_seqlens_q, requests, tokens, HEADS, ROWS)
    key_count = 0
    if (request >= 0) & (request < requests):
        key_count = load_index(kv_lengths + request, key_capacity)
    used = tl.maximum(tl.minimum(segment_count(key_count), parts), 1)
    if (first_row < 0) | (first_row // HEADS >= query_count) | (part >= used):
        return

    row = first_row + tl.arange(0, ROWS)
    wanted = row // HEADS < query_count
    token, head = (first_token + row // HEADS).to(tl.int64), (row % HEADS).to(tl.int64)
    queries = q + token * q_strides[0] + head * q_strides[1]
    q_latent = _load_columns(queries, q_strides[2], wanted, 0, LATENT)
    q_rotary = _load_columns(queries, q_strides[2], wanted, LATENT, ROTARY)

    # How many keys each row sees, and how many any of them does.
    visible, reach = tl.full((ROWS,), 0, tl.int32) + key_count, key_count
    if CAUSAL:
        history = key_count - query_count + 1
        visible = tl.minimum(history + row // HEADS, key_count)
        reach = tl.minimum(tl.maximum(history + (first_row + ROWS - 1) // HEADS, 0), key_count)

    pages = page_table + request.to(tl.int64) * table_stride
    last_segment = segment_count(key_count) - used + part
    state = empty_state(ROWS, LATENT)
    for segment in range(
        tl.where(part == 0, 0, last_segment), tl.minimum(last_segment + 1, segment_count(reach))
    ):
        fresh, stop = empty_state(ROWS, LATENT), tl.minimum(segment_start(segment + 1), reach)
        for first in range(segment_start(segment), stop, KEYS):
            position = first + tl.arange(0, KEYS)
            # Unused slots may hold NaN, which a weight of zero would not cancel, so they are never read.
            stored = position < stop
            page = tl.load(pages + position // PAGE_SIZE, mask=stored)
            page = tl.minimum(tl.maximum(page, 0), last_page).to(tl.int64)
            slot = (position % PAGE_SIZE).to(tl.int64)
            latent = _load_keys(
                cache, strides, scales, scale_strides, page, slot, stored, q_latent.dtype, BLOCK, 0, LATENT
            )
            rotary = _load_keys(
                cache,
                strides,
                scales,
                scale_strides,
                page,
                slot,
                stored,
                q_latent.dtype,
                BLOCK,
                LATENT,
                ROTARY,
            )
            scores = tl.dot(q_latent, latent.T, tl.dot(q_rotary, rotary.T))
            fresh = absorb(
                fresh, tl.where(position[None, :] < visible[:, None], scores, -float("inf")), latent, scale
            )
        state = fold(state, fresh)

    channels = tl.arange(0, LATENT)[None, :]
    if partials is None:
        values, log_mass = finish(state)
        rows = out + token * out_strides[0] + head * out_strides[1]
        tl.store(rows[:, None] + channels.to(tl.int64) * out_strides[2], values, mask=wanted[:, None])
        if lse is not None:
            tl.store(lse + token * HEADS + head, log_mass, mask=wanted)
    else:
        record = partials + ((token * HEADS + head) * parts + part) * (LATENT + 4)
        tl.store(record[:, None] + channels, state[2], mask=wanted[:, None])
        tl.store(record + LATENT, state[0], mask=wanted)
        tl.store(record + LATENT + 1, state[1], mask=wanted)
        tl.store(parts_used + token, used, mask=wanted & (head == 0) & (part == 0))
