"""Attention on any GPU: one kernel for prefill and decode, packed and paged, and one that joins splits.

A program takes one KV head and a tile of one request's query rows. The rows are the (token, head) pairs
that read that KV head, so even a single decoded token shares each key among its whole group:

    row    0    1    2    3    4    5   ...      with a GROUP of 3
    token  0    0    0    1    1    1
    head   0    1    2    0    1    2

When such programs are too few to fill the GPU, a request's segments are dealt out to `parts` that are
stored apart and folded by `join_kernel`. If there are more segments than parts, the first part folds the
surplus itself. That is still a fold from left to right, so any number of parts gives the same bits:

    segments   0  1  2  3  4  5
    4 parts   [0  1  2][3][4][5]

The tokens before the first request, and those after the last, count as two more requests without keys.
"""

import triton
import triton.language as tl

from truewarp.ops.softmax_attention.quantized.kernel import absorb_codes, score_codes, to_int8
from truewarp.ops.softmax_attention.ragged import (
    find_request,
    first_tile,
    load_channels,
    load_index,
    request_start,
)
from truewarp.ops.softmax_attention.ranges import along_path, key_range, span_of_any
from truewarp.ops.softmax_attention.softmax import (
    absorb,
    empty_state,
    finish,
    fold,
    segment_count,
    segment_start,
    sink_state,
    tanh,
)


@triton.jit
def _absorb_keys(
    state, scoring, keys, start, stop, starts, ends, path,
    PAGE_SIZE: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Absorb the keys from `start` to `stop`. If MASKED, a row sees only its own range.

    Without `starts`, every range starts at 0. A `path` leads to the keys of one node of a tree.
    """
    q, scale, cap_scale, int8_q, int8_weights = scoring
    k, v, k_strides, v_strides, pages, last_page, coding, kv_head = keys
    for first in range(start, stop, KEYS):
        position = first + tl.arange(0, KEYS)
        # Unused slots may hold NaN, which a weight of zero would not cancel, so they are never read.
        stored = position < stop if MASKED else None
        key = position if path is None else along_path(position, path)
        if PAGE_SIZE:
            page = tl.load(pages + key // PAGE_SIZE, mask=stored)
            page = tl.minimum(tl.maximum(page, 0), last_page).to(tl.int64)
            slot = (key % PAGE_SIZE).to(tl.int64)
            k_rows = k + page * k_strides[0] + slot * k_strides[1]
            v_rows = v + page * v_strides[0] + slot * v_strides[1]
        else:
            k_rows = k + key.to(tl.int64) * k_strides[1]
            v_rows = v + key.to(tl.int64) * v_strides[1]
        if coding[0] is None:
            k_tile = load_channels(k_rows, k_strides[3], stored, DIM, q.shape[1])
            scores = tl.dot(q, k_tile.T, input_precision="ieee")
        else:
            k_codes = (k_rows, k_strides[3], coding[0], coding[1], (page, slot, kv_head))
            scores = score_codes(q, int8_q, k_codes, stored, DIM)
        if cap_scale is not None:
            scores = tanh(scores * cap_scale)
        if MASKED:
            seen = position[None, :] < ends[:, None]
            if starts is not None:
                seen &= position[None, :] >= starts[:, None]
            scores = tl.where(seen, scores, -float("inf"))
        if coding[0] is None:
            state = absorb(state, scores, load_channels(v_rows, v_strides[3], stored, DIM, q.shape[1]), scale)
        else:
            v_codes = (v_rows, v_strides[3], coding[2], coding[3], (page, slot, kv_head))
            state = absorb_codes(state, scores, scale, q, int8_weights, v_codes, stored, DIM)
    return state


@triton.jit
def _store_results(state, out, lse, out_strides, token, head, wanted, HEADS: tl.constexpr, DIM: tl.constexpr):
    values, log_mass = finish(state)
    channels = tl.arange(0, values.shape[1])
    rows = out + token * out_strides[0] + head * out_strides[1]
    mask = wanted[:, None] & (channels < DIM)[None, :]
    tl.store(rows[:, None] + channels.to(tl.int64)[None, :] * out_strides[2], values, mask=mask)
    if lse is not None:
        tl.store(lse + token * HEADS + head, log_mass, mask=wanted)


# Nothing that changes from batch to batch may cause a recompile.
@triton.jit(
    do_not_specialize=["tokens", "requests", "key_capacity", "table_stride", "last_page", "parts", "window"],
    do_not_specialize_on_alignment=[
        "cu_seqlens_q",
        "key_extents",
        "page_table",
        "sinks",
        "key_ranges",
        "parents",
    ],
)
def attention_kernel(
    q, k, v, cu_seqlens_q, key_extents, page_table, out, lse, partials, parts_used,
    q_strides, k_strides, v_strides, out_strides, table_stride,
    tokens, requests, key_capacity, last_page, parts, scale, window, cap_scale, sinks, key_ranges, parents,
    coding, INT8_PRODUCTS: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr, CAUSAL: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """PAGE_SIZE is 0 for packed keys, which come as one long page. `partials` is None unless split.

    `coding` is four Nones unless `k` and `v` are the codes of a quantised cache.
    """
    KV_HEADS: tl.constexpr = HEADS // GROUP
    # Late tiles see the most keys, so they start first.
    order = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = order // KV_HEADS, (order % KV_HEADS).to(tl.int64)
    request = find_request(tile, cu_seqlens_q, requests, tokens, GROUP, ROWS)
    first_token = request_start(request, cu_seqlens_q, requests, tokens)
    query_count = request_start(request + 1, cu_seqlens_q, requests, tokens) - first_token
    first_row = (tile - first_tile(request, first_token, GROUP, ROWS)) * ROWS

    first_key, key_count = 0, 0
    if (request >= 0) & (request < requests):
        key_count = load_index(key_extents + request, key_capacity)
        if not PAGE_SIZE:
            first_key = key_count
            key_count = tl.maximum(load_index(key_extents + request + 1, key_capacity) - first_key, 0)
    used = tl.maximum(tl.minimum(segment_count(key_count), parts), 1)
    if (first_row < 0) | (first_row // GROUP >= query_count) | (tl.program_id(1) >= used):
        return

    row = first_row + tl.arange(0, ROWS)
    wanted = row // GROUP < query_count
    token, head = (first_token + row // GROUP).to(tl.int64), kv_head * GROUP + row % GROUP
    queries = load_channels(
        q + token * q_strides[0] + head * q_strides[1], q_strides[2], wanted, DIM, PADDED_DIM
    )

    # Each row sees a range of keys. All of them see `clear` to `shared`, and some see `floor` to `reach`.
    RANGED: tl.constexpr = window is not None or key_ranges is not None or parents is not None
    starts, ends, shared, reach = None, tl.full((ROWS,), 0, tl.int32) + key_count, key_count, key_count
    if RANGED:
        starts, ends = key_range(
            row // GROUP, (first_token, query_count, key_count), window, key_ranges, parents, CAUSAL
        )
        clear, shared = tl.max(starts), tl.min(ends)
        floor, reach = span_of_any(starts, ends)
    elif CAUSAL:
        history = key_count - query_count + 1
        ends = tl.minimum(history + row // GROUP, key_count)
        shared = tl.maximum(history + first_row // GROUP, 0)
        reach = tl.minimum(tl.maximum(history + (first_row + ROWS - 1) // GROUP, 0), key_count)

    k += kv_head * k_strides[2] + tl.cast(first_key, tl.int64) * k_strides[1]
    v += kv_head * v_strides[2] + tl.cast(first_key, tl.int64) * v_strides[1]
    pages = page_table + request.to(tl.int64) * table_stride if PAGE_SIZE else key_extents
    scoring = (
        queries, scale, cap_scale,
        to_int8(queries) if INT8_PRODUCTS != "" else None, True if INT8_PRODUCTS == "qk_pv" else None,
    )  # fmt: skip
    keys = (k, v, k_strides, v_strides, pages, last_page, coding, kv_head)
    surplus = segment_count(key_count) - used

    for part in range(tl.program_id(1), used, tl.num_programs(1)):
        state = empty_state(ROWS, PADDED_DIM)
        if sinks is not None:
            state = sink_state(tl.where(part == 0, tl.load(sinks + head), -float("inf")), PADDED_DIM)
        last_segment = surplus + part
        first_segment = tl.where(part == 0, 0, last_segment)
        if RANGED:
            first_segment = tl.maximum(first_segment, segment_count(floor + 1) - 1)
        for segment in range(first_segment, tl.minimum(last_segment + 1, segment_count(reach))):
            start, end = segment_start(segment), tl.minimum(segment_start(segment + 1), reach)
            fresh, stop = empty_state(ROWS, PADDED_DIM), end
            if parents is not None:
                # From the tile in which the prefix ends, each node reads keys of its own.
                prefix = key_count - query_count
                stop = tl.minimum(tl.maximum(prefix // KEYS * KEYS, start), end)
            if RANGED:
                first = tl.maximum(floor // KEYS * KEYS, start)
                start = tl.minimum(tl.maximum(tl.cdiv(clear, KEYS) * KEYS, first), stop)
                fresh = _absorb_keys(
                    fresh, scoring, keys, first, start, starts, ends, None, PAGE_SIZE, KEYS, DIM, True
                )
            edge = tl.maximum(tl.minimum(shared, stop) // KEYS * KEYS, start)
            fresh = _absorb_keys(
                fresh, scoring, keys, start, edge, starts, ends, None, PAGE_SIZE, KEYS, DIM, False
            )
            fresh = _absorb_keys(
                fresh, scoring, keys, edge, stop, starts, ends, None, PAGE_SIZE, KEYS, DIM, True
            )
            if parents is not None:
                for node in range(
                    first_row // GROUP, tl.minimum(tl.cdiv(first_row + ROWS, GROUP), query_count)
                ):
                    own_ends = tl.where(row // GROUP == node, ends, 0)
                    own_end = tl.max(own_ends)
                    path = (parents + first_token, node, own_end, prefix)
                    fresh = _absorb_keys(
                        fresh, scoring, keys, stop, tl.minimum(own_end, end), starts, own_ends,
                        path, PAGE_SIZE, KEYS, DIM, True,
                    )  # fmt: skip
            state = fold(state, fresh)

        if partials is None:
            _store_results(state, out, lse, out_strides, token, head, wanted, HEADS, DIM)
        else:
            record = partials + ((token * HEADS + head) * parts + part) * (PADDED_DIM + 4)
            tl.store(record[:, None] + tl.arange(0, PADDED_DIM)[None, :], state[2], mask=wanted[:, None])
            tl.store(record + PADDED_DIM, state[0], mask=wanted)
            tl.store(record + PADDED_DIM + 1, state[1], mask=wanted)
            tl.store(parts_used + token, used, mask=wanted & (head == 0) & (part == 0))


@triton.jit(do_not_specialize=["parts"])
def join_kernel(
    partials, parts_used, out, lse, out_strides, parts,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
):  # fmt: skip
    """Fold one head of one token. A record holds the values, the top, the mass, and padding to 16 bytes."""
    row = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    state = empty_state(1, PADDED_DIM)
    for part in tl.range(0, load_index(parts_used + tl.program_id(0) // HEADS, parts), num_stages=4):
        record = partials + (row * parts + part) * (PADDED_DIM + 4)
        values = tl.load(record[:, None] + tl.arange(0, PADDED_DIM)[None, :])
        state = fold(state, (tl.load(record + PADDED_DIM), tl.load(record + PADDED_DIM + 1), values))
    _store_results(state, out, lse, out_strides, row // HEADS, row % HEADS, row >= 0, HEADS, DIM)
