"""The gradients of packed attention, with the weights recomputed tile by tile from the log-sum-exp.

    weights  = exp(scale * q @ k.T - lse)
    d_scores = weights * (d_out @ v.T - center)        center = sum(weights * (d_out @ v.T)) - d_lse
    d_q = scale * d_scores @ k       d_k = scale * d_scores.T @ q       d_v = weights.T @ d_out

One kernel owns tiles of queries and walks their keys, and then another owns tiles of keys and walks their
queries. Both compute the weights, and in return each gradient is summed by one program in one order, without
atomics. As in kernel.py, the rows are the (token, head) pairs that read one KV head, so a key's sum over its
group of heads is part of the same walk.

A row's center is needed before its walk, and sum(d_out * out) gives it only as exactly as `out` was rounded.
Where a few keys have most of the weight, that error would be the largest in d_q and d_k. So it serves as a
guess: the walk also sums how far the guess is off, and the weighted mean of the keys, which correct d_q.

Under a soft cap, d_scores is also multiplied by the slope of the tanh. A sink is a key whose value is zero.

A tensor of heads is a tuple of its pointer and its strides between tokens and between heads, which count
packs of 8 channels so that the compiler knows every head to be aligned.
"""

import triton
import triton.language as tl

from truewarp.ops.softmax_attention.ragged import (
    find_prompt,
    first_tile,
    load_channels,
    locate,
    request_span,
    store_channels,
)
from truewarp.ops.softmax_attention.ranges import key_range, span_of_any
from truewarp.ops.softmax_attention.softmax import tanh

_LOG2_E = tl.constexpr(1.4426950408889634)
_COUNTS = ["tokens", "keys", "requests", "prompts", "tiles", "window"]
_OFFSETS = ["cu_seqlens_q", "cu_seqlens_k", "cu_prompts", "sinks", "key_ranges"]


@triton.jit
def _heads_at(tensor, token, head):
    pointer, token_stride, head_stride = tensor
    return pointer + (token.to(tl.int64) * token_stride + head.to(tl.int64) * head_stride) * 8


@triton.jit
def _from(tensor, token, head):
    return _heads_at(tensor, token, head), tensor[1], tensor[2]


@triton.jit
def _add_product(total, left, right):
    if right.dtype == tl.float32:
        # As in the GEMM, one long chain of fp32 roundings would be too inexact.
        total = tl.fma(tl.dot(left, right, input_precision="ieee"), 1.0, total)
    else:
        total = tl.dot(left.to(right.dtype), right, total)
    return total


@triton.jit
def _walk_keys(
    totals, queries, source, start, stop, starts, ends,
    KEYS: tl.constexpr, DIM: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Add the keys from `start` to `stop`. If MASKED, a row sees only its own range."""
    d_q, mean_key, shortfall = totals
    q, d_out, log_mass, guess, scale, cap_scale = queries
    k, v, first_key, kv_head = source
    for first in range(start, stop, KEYS):
        position = first + tl.arange(0, KEYS)
        stored = position < stop if MASKED else None
        k_tile = load_channels(_heads_at(k, first_key + position, kv_head), 1, stored, DIM, q.shape[1])
        v_tile = load_channels(_heads_at(v, first_key + position, kv_head), 1, stored, DIM, q.shape[1])
        scores = tl.dot(q, k_tile.T, input_precision="ieee")
        d_weights = tl.dot(d_out, v_tile.T, input_precision="ieee")
        if cap_scale is not None:
            scores = tanh(scores * cap_scale)
        weights = tl.exp2(tl.fma(scores, scale, -log_mass[:, None]))
        if MASKED:
            seen = position[None, :] < ends[:, None]
            if starts is not None:
                seen &= position[None, :] >= starts[:, None]
            weights = tl.where(seen, weights, 0.0)
        d_scores = weights * (d_weights - guess[:, None])
        shortfall += tl.sum(d_scores, 1)
        if cap_scale is not None:
            slopes = tl.fma(scores, -scores, 1.0)
            d_scores, weights = d_scores * slopes, weights * slopes
        d_q = _add_product(d_q, d_scores, k_tile)
        mean_key = _add_product(mean_key, weights, k_tile)
    return d_q, mean_key, shortfall


@triton.jit
def _read_keys(totals, queries, source, offset, count, starts, ends, KEYS: tl.constexpr, DIM: tl.constexpr):
    """Add a run of `count` keys, whose first has the position `offset`."""
    ends = tl.minimum(tl.maximum(ends - offset, 0), count)
    clear, edge, reach = 0, tl.min(ends) // KEYS * KEYS, tl.max(ends)
    if starts is not None:
        starts = tl.minimum(tl.maximum(starts - offset, 0), count)
        floor, reach = span_of_any(starts, ends)
        clear = tl.minimum(tl.cdiv(tl.max(starts), KEYS) * KEYS, reach)
        totals = _walk_keys(
            totals, queries, source, floor // KEYS * KEYS, clear, starts, ends, KEYS, DIM, True
        )
        edge = tl.maximum(tl.minimum(edge, reach // KEYS * KEYS), clear)
    totals = _walk_keys(totals, queries, source, clear, edge, starts, ends, KEYS, DIM, False)
    return _walk_keys(totals, queries, source, edge, reach, starts, ends, KEYS, DIM, True)


@triton.jit(do_not_specialize=_COUNTS, do_not_specialize_on_alignment=_OFFSETS)
def query_gradients_kernel(
    q, k, v, d_out, out, lse, d_lse, d_q, sink_terms, log_masses, centers,
    cu_seqlens_q, cu_seqlens_k, cu_prompts, tokens, keys, requests, prompts, tiles, scale, scale_in_bits,
    window, cap_scale, sinks, key_ranges,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    CAUSAL: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Also records each row's log-sum-exp in bits and its center, as [KV_HEADS, tiles, ROWS].

    Whole tiles are recorded, so that the other kernel may fetch them aligned and without a mask.
    """
    # Late tiles see the most keys, so they start first.
    order = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = order // KV_HEADS, order % KV_HEADS
    request, first_token, query_count, first_row = locate(tile, cu_seqlens_q, requests, tokens, GROUP, ROWS)
    if (first_row < 0) | (first_row // GROUP >= query_count):
        return

    row = first_row + tl.arange(0, ROWS)
    wanted = row // GROUP < query_count
    token, head = first_token + row // GROUP, kv_head * GROUP + row % GROUP
    q_tile = load_channels(_heads_at(q, token, head), 1, wanted, DIM, PADDED_DIM)
    d_out_tile = load_channels(_heads_at(d_out, token, head), 1, wanted, DIM, PADDED_DIM)
    out_tile = load_channels(_heads_at(out, token, head), 1, wanted, DIM, PADDED_DIM)
    scalar = token.to(tl.int64) * (KV_HEADS * GROUP) + head
    log_mass = tl.load(lse + scalar, mask=wanted, other=0.0) * _LOG2_E
    guess = tl.sum(d_out_tile.to(tl.float32) * out_tile.to(tl.float32), 1)

    first_key, key_count = request_span(request, cu_seqlens_k, requests, keys)
    queries = (q_tile, d_out_tile, log_mass, guess, scale_in_bits, cap_scale)
    zeros = tl.zeros((ROWS, PADDED_DIM), tl.float32)
    totals = zeros, zeros, tl.zeros((ROWS,), tl.float32)
    borrowed = 0
    if cu_prompts is not None:
        prompt, _ = find_prompt(request, cu_prompts, prompts, requests)
        prompt_key, borrowed = request_span(prompt, cu_seqlens_k, requests, keys)
        borrowed = tl.where(prompt == request, 0, borrowed)
    sizes = (first_token, query_count, borrowed + key_count)
    firsts, ends = key_range(row // GROUP, sizes, window, key_ranges, None, CAUSAL)
    starts = None if window is None and key_ranges is None else firsts
    if cu_prompts is not None:
        totals = _read_keys(
            totals, queries, (k, v, prompt_key, kv_head), 0, borrowed, starts, ends, KEYS, DIM
        )
    totals = _read_keys(
        totals, queries, (k, v, first_key, kv_head), borrowed, key_count, starts, ends, KEYS, DIM
    )

    gradient, mean_key, shortfall = totals
    if d_lse is not None:
        shortfall -= tl.load(d_lse + scalar, mask=wanted, other=0.0)
    # A query that sees no key passes nothing on, whatever its upstream gradient.
    sees = wanted & (log_mass != -float("inf"))
    if sinks is not None:
        sink_weight = tl.exp2(tl.load(sinks + head) * _LOG2_E - log_mass)
        shortfall -= sink_weight * guess
        tl.store(sink_terms + scalar, -sink_weight * (guess + shortfall), mask=sees)
    gradient = tl.where(sees[:, None], (gradient - shortfall[:, None] * mean_key) * scale, 0.0)
    store_channels(_heads_at(d_q, token, head), gradient, wanted, DIM)
    record = (kv_head.to(tl.int64) * tiles + tile) * ROWS + tl.arange(0, ROWS)
    tl.store(log_masses + record, log_mass)
    tl.store(centers + record, tl.where(sees, guess + shortfall, 0.0))


@triton.jit
def _walk_queries(
    totals, owned, source, start, stop, first_reader, ranged, window, key_ranges,
    GROUP: tl.constexpr, ROWS: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    """Add a request's tiles from `start` to `stop`.

    A key is seen from its `first_reader` on, or by the rows whose ranges hold it, or without either by all.
    """
    d_k, d_v = totals
    k, v, scale, cap_scale = owned
    q, d_out, log_masses, centers, first_row, row_count = source
    for tile in range(start, stop):
        row = tile * ROWS + tl.arange(0, ROWS)
        # A row that is not loaded is all zeros, and so adds nothing.
        stored = row < row_count if first_reader is None else (row >= first_row) & (row < row_count)
        if ranged is not None:
            position, sizes = ranged
            starts, ends = key_range(row // GROUP, sizes, window, key_ranges, None, CAUSAL)
            stored &= starts < ends
        q_tile = load_channels(_heads_at(q, row // GROUP, row % GROUP), 1, stored, DIM, k.shape[1])
        d_out_tile = load_channels(_heads_at(d_out, row // GROUP, row % GROUP), 1, stored, DIM, k.shape[1])
        log_mass, center = tl.load(log_masses + row), tl.load(centers + row)
        # With keys as rows, the weights leave one product in the layout in which they enter the next.
        scores = tl.dot(k, q_tile.T, input_precision="ieee")
        d_weights = tl.dot(v, d_out_tile.T, input_precision="ieee")
        if cap_scale is not None:
            scores = tanh(scores * cap_scale)
        weights = tl.exp2(tl.fma(scores, scale, -log_mass[None, :]))
        if ranged is not None:
            seen = (position[:, None] >= starts[None, :]) & (position[:, None] < ends[None, :])
            weights = tl.where(seen, weights, 0.0)
        if first_reader is not None:
            weights = tl.where(row[None, :] >= first_reader[:, None], weights, 0.0)
        d_v = _add_product(d_v, weights, d_out_tile)
        if cap_scale is not None:
            weights *= tl.fma(scores, -scores, 1.0)
        d_k = _add_product(d_k, weights * (d_weights - center[None, :]), q_tile)
    return d_k, d_v


@triton.jit
def _find_readers(first, end, low, high, sizes, key_ranges, CAUSAL: tl.constexpr):
    """Narrow the queries from `first` to `end` to the span of those that see a key in `low` to `high`."""
    STEP: tl.constexpr = 1024
    earliest, latest = end, first
    for start in range(first, end, STEP):
        query = start + tl.arange(0, STEP)
        starts, ends = key_range(query, sizes, None, key_ranges, None, CAUSAL)
        reads = (query < end) & (tl.maximum(starts, low) < tl.minimum(ends, high))
        earliest = tl.minimum(earliest, tl.min(tl.where(reads, query, end)))
        latest = tl.maximum(latest, tl.max(tl.where(reads, query + 1, first)))
    return earliest, latest


@triton.jit
def _read_queries(
    totals, owned, batch, request, offset, remaining, window, key_ranges,
    GROUP: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr, ROWS: tl.constexpr, RECORDS: tl.constexpr,
):  # fmt: skip
    """Add the queries of a request that has `offset` keys before this tile, and `remaining` from it on."""
    KEYS: tl.constexpr = totals[0].shape[0]
    q, d_out, log_masses, centers, kv_head, cu_seqlens_q, requests, tokens, tiles = batch
    first_token, query_count = request_span(request, cu_seqlens_q, requests, tokens)
    q, d_out = _from(q, first_token, kv_head * GROUP), _from(d_out, first_token, kv_head * GROUP)
    record = (kv_head.to(tl.int64) * tiles + first_tile(request, first_token, GROUP, RECORDS)) * RECORDS
    # The first query that sees the tile's first key.
    diagonal = query_count - remaining
    first_row, row_count = tl.maximum(diagonal, 0) * GROUP, query_count * GROUP
    source = (q, d_out, log_masses + record, centers + record, first_row, row_count)
    if window is not None or key_ranges is not None:
        sizes = (first_token, query_count, offset + remaining)
        first, end = first_row // GROUP if CAUSAL else tl.zeros_like(first_row), query_count
        if window is not None:
            end = tl.maximum(tl.minimum(diagonal + KEYS + tl.minimum(window, remaining), end), first)
        if key_ranges is not None:
            first, end = _find_readers(first, end, offset, offset + KEYS, sizes, key_ranges, CAUSAL)
        ranged = (offset + tl.arange(0, KEYS), sizes)
        start, stop = first * GROUP // ROWS, tl.cdiv(end * GROUP, ROWS)
        totals = _walk_queries(
            totals, owned, source, start, stop, None, ranged, window, key_ranges, GROUP, ROWS, DIM, CAUSAL
        )
    else:
        edge, stop = 0, tl.cdiv(row_count, ROWS)
        if CAUSAL:
            first_reader = tl.maximum(diagonal + tl.arange(0, KEYS), 0) * GROUP
            edge = tl.minimum(tl.cdiv(tl.maximum(diagonal + KEYS - 1, 0) * GROUP, ROWS), stop)
            totals = _walk_queries(
                totals, owned, source, first_row // ROWS, edge, first_reader, None, None, None,
                GROUP, ROWS, DIM, CAUSAL,
            )  # fmt: skip
        totals = _walk_queries(
            totals, owned, source, edge, stop, None, None, None, None, GROUP, ROWS, DIM, CAUSAL
        )
    return totals


@triton.jit(do_not_specialize=_COUNTS, do_not_specialize_on_alignment=_OFFSETS)
def key_gradients_kernel(
    q, k, v, d_out, d_k, d_v, log_masses, centers,
    cu_seqlens_q, cu_seqlens_k, cu_prompts, tokens, keys, requests, prompts, tiles, scale, scale_in_bits,
    window, cap_scale, sinks, key_ranges,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    CAUSAL: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, RECORDS: tl.constexpr,
):  # fmt: skip
    """RECORDS is the other kernel's ROWS."""
    tl.static_assert(RECORDS % ROWS == 0)
    tile, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    request, first_key, key_count, first_position = locate(tile, cu_seqlens_k, requests, keys, 1, KEYS)
    if (first_position < 0) | (first_position >= key_count):
        return

    position = first_position + tl.arange(0, KEYS)
    key, wanted = first_key + position, position < key_count
    k_tile = load_channels(_heads_at(k, key, kv_head), 1, wanted, DIM, PADDED_DIM)
    v_tile = load_channels(_heads_at(v, key, kv_head), 1, wanted, DIM, PADDED_DIM)
    owned, remaining = (k_tile, v_tile, scale_in_bits, cap_scale), key_count - first_position
    batch = (q, d_out, log_masses, centers, kv_head, cu_seqlens_q, requests, tokens, tiles)

    totals = tl.zeros((KEYS, PADDED_DIM), tl.float32), tl.zeros((KEYS, PADDED_DIM), tl.float32)
    if cu_prompts is None:
        totals = _read_queries(
            totals, owned, batch, request, first_position, remaining, window, key_ranges,
            GROUP, DIM, CAUSAL, ROWS, RECORDS,
        )  # fmt: skip
    else:
        prompt, end = find_prompt(request, cu_prompts, prompts, requests)
        borrowed = tl.where(prompt == request, 0, request_span(prompt, cu_seqlens_k, requests, keys)[1])
        for reader in range(request, tl.where(prompt == request, end, request + 1)):
            later = tl.where(reader == request, 0, request_span(reader, cu_seqlens_k, requests, keys)[1])
            totals = _read_queries(
                totals, owned, batch, reader, borrowed + first_position, remaining + later, window,
                key_ranges, GROUP, DIM, CAUSAL, ROWS, RECORDS,
            )  # fmt: skip
    store_channels(_heads_at(d_k, key, kv_head), totals[0] * scale, wanted, DIM)
    store_channels(_heads_at(d_v, key, kv_head), totals[1], wanted, DIM)
