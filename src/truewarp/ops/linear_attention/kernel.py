"""The chunked form, in two passes. `reference._chunk` has the same formulas in plain PyTorch.

`solve_kernel` does, for all chunks at once, whatever does not depend on the state. Only the delta rule needs
it. `scan_kernel` then carries some rows of a state through a request's chunks. It works with tokens along
the columns, so that each product's result is the next one's left operand and never leaves the registers.
On Hopper, hopper/scan.cu takes its place.
"""

import triton
import triton.language as tl

from truewarp.ops.linear_attention import reference

CHUNK = tl.constexpr(reference.CHUNK)
_LEVELS = tl.constexpr(reference.CHUNK.bit_length() - 1)
_NORM_EPS = tl.constexpr(reference.NORM_EPS)
_LEAST_LOG_DECAY = tl.constexpr(reference.LEAST_LOG_DECAY)
_LOG2_E = tl.constexpr(1.4426950408889634)

# For each chunk and head, the first pass leaves two square matrices and four vectors of factors.
MATRICES, FACTORS = tl.constexpr(2), tl.constexpr(4)
_SOLUTION, _SCORES = tl.constexpr(0), tl.constexpr(1)
_RECALL, _READ, _WRITE, _CARRY = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)


@triton.jit
def _bound(cu_seqlens, index, tokens):
    return tl.minimum(tl.maximum(tl.load(cu_seqlens + index), 0), tokens).to(tl.int32)


@triton.jit
def _first_chunk(start, request):
    """Numbers chunks with no prefix sum, by leaving each request room for one that is not full."""
    return start // CHUNK + request


@triton.jit
def _tile(x, stride, first, column, WIDTH: tl.constexpr):
    corner = x + first.to(tl.int64) * stride + column
    return corner + (tl.arange(0, CHUNK)[:, None] * stride + tl.arange(0, WIDTH)[None, :])


@triton.jit
def _matrix(matrices, entry, which):
    return _tile(matrices, CHUNK, (entry * MATRICES + which) * CHUNK, 0, CHUNK)


@triton.jit
def _factors(factors, entry, which):
    return factors + (entry * FACTORS + which) * CHUNK


@triton.jit
def _log2_decay(log_decay):
    return tl.maximum(log_decay, _LEAST_LOG_DECAY, tl.PropagateNan.ALL) * _LOG2_E


@triton.jit
def _inverse_norms(products):
    place = tl.arange(0, CHUNK)
    return tl.rsqrt(tl.sum(tl.where(place[:, None] == place[None, :], products, 0.0), 1) + _NORM_EPS)


@triton.jit
def _invert(lower):
    """Return the inverse of I + `lower`, doubling the size of the inverted diagonal blocks in each step.

    Unlike a power series, this never meets a value much larger than its result. So it can use fp16, which
    has three more bits than bf16.
    """
    place = tl.arange(0, CHUNK)
    apart = place[:, None] ^ place[None, :]
    negated = (-lower).to(tl.float16)
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in tl.static_range(1, _LEVELS):
        blocks = inverse.to(tl.float16)
        links = tl.where(apart >> level == 1, tl.dot(blocks, negated), 0.0)
        inverse = tl.dot(links.to(tl.float16), blocks, inverse)
    return inverse


@triton.jit(do_not_specialize=["log_decay", "beta", "cu_seqlens", "tokens", "requests", "heads", "group"])
def solve_kernel(
    q, k, log_decay, beta, cu_seqlens, matrices, factors, q_stride, k_stride,
    tokens, requests, heads, group, scale, KEY_DIM: tl.constexpr, NORMALIZE: tl.constexpr,
):  # fmt: skip
    entry = tl.program_id(0).to(tl.int64)
    chunk, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    request, beyond = 0, requests
    while beyond - request > 1:
        middle = (request + beyond) // 2
        reached = _first_chunk(_bound(cu_seqlens, middle, tokens), middle) <= chunk
        request, beyond = tl.where(reached, middle, request), tl.where(reached, beyond, middle)
    start, end = _bound(cu_seqlens, request, tokens), _bound(cu_seqlens, request + 1, tokens)
    first = start + (chunk - _first_chunk(start, request)) * CHUNK
    if (first < start) | (first >= end):
        return

    place = tl.arange(0, CHUNK)
    live = place < end - first
    gates = (first + place).to(tl.int64) * heads + head
    keys = tl.load(_tile(k, k_stride, first, head // group * KEY_DIM, KEY_DIM), live[:, None], 0.0)
    queries = tl.load(_tile(q, q_stride, first, head // group * KEY_DIM, KEY_DIM), live[:, None], 0.0)
    strengths = tl.load(beta + gates, live, 0.0).to(tl.float32)
    logs = tl.cumsum(_log2_decay(tl.load(log_decay + gates, live, 0.0)), 0)
    last_log = tl.sum(tl.where(place == CHUNK - 1, logs, 0.0), 0)

    q_scales, k_scales = tl.full([CHUNK], scale, tl.float32), tl.full([CHUNK], 1.0, tl.float32)
    if NORMALIZE:
        q_scales *= _inverse_norms(tl.dot(queries, queries.T))
    overlaps = tl.dot(keys, keys.T)
    if NORMALIZE:
        k_scales = _inverse_norms(overlaps)
    tl.store(_factors(factors, entry, _RECALL) + place, -k_scales * tl.exp2(logs))
    tl.store(_factors(factors, entry, _READ) + place, q_scales * tl.exp2(logs))
    tl.store(_factors(factors, entry, _WRITE) + place, k_scales * tl.exp2(last_log - logs))
    tl.store(_factors(factors, entry, _CARRY), tl.exp2(last_log))

    remains = tl.exp2(logs[:, None] - logs[None, :]) * k_scales[None, :]
    lower = tl.where(
        place[:, None] > place[None, :], overlaps * remains * (strengths * k_scales)[:, None], 0.0
    )
    scores = tl.where(
        place[:, None] >= place[None, :], tl.dot(queries, keys.T) * remains * q_scales[:, None], 0.0
    )
    tl.store(_matrix(matrices, entry, _SCORES), scores.to(keys.dtype))
    tl.store(_matrix(matrices, entry, _SOLUTION), (_invert(lower) * strengths[None, :]).to(keys.dtype))


@triton.jit(do_not_specialize=["log_decay", "slots", "cu_seqlens", "tokens", "slot_count", "heads", "group"])
def scan_kernel(
    q, k, v, log_decay, slots, cu_seqlens, matrices, factors, out, states,
    q_stride, k_stride, v_stride, out_stride, state_strides, tokens, slot_count, heads, group, scale,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    matrix, first_row = tl.program_id(0) // (VALUE_DIM // ROWS), tl.program_id(0) % (VALUE_DIM // ROWS) * ROWS
    request, head = matrix // heads, matrix % heads
    key_column, value_column = head // group * KEY_DIM, head * VALUE_DIM + first_row
    start, end = _bound(cu_seqlens, request, tokens), _bound(cu_seqlens, request + 1, tokens)
    slot = tl.load(slots + request).to(tl.int64)
    place = tl.arange(0, CHUNK)
    dtype: tl.constexpr = q.dtype.element_ty
    if (slot < 0) | (slot >= slot_count) | (end <= start):
        for chunk in range(tl.cdiv(end - start, CHUNK)):
            first = start + chunk * CHUNK
            tl.store(_tile(out, out_stride, first, value_column, ROWS), 0.0, place[:, None] < end - first)
        return

    rows, columns = first_row + tl.arange(0, ROWS).to(tl.int64), tl.arange(0, KEY_DIM).to(tl.int64)
    stored = states + slot * state_strides[0] + head.to(tl.int64) * state_strides[1]
    stored += rows[:, None] * state_strides[2] + columns[None, :] * state_strides[3]
    state = tl.load(stored)
    if matrices is None:
        # Lightning attention's decay is the same for every token.
        rate = _log2_decay(tl.load(log_decay + head))
        ages = place[:, None] - place[None, :]
        remains = tl.where(ages >= 0, scale * tl.exp2(rate * ages), 0.0)
        read = scale * tl.exp2(rate * (place + 1))

    for chunk in range(tl.cdiv(end - start, CHUNK)):
        first = start + chunk * CHUNK
        live = place[:, None] < end - first
        keys = tl.load(_tile(k, k_stride, first, key_column, KEY_DIM), live, 0.0)
        queries = tl.load(_tile(q, q_stride, first, key_column, KEY_DIM), live, 0.0)
        values = tl.load(_tile(v, v_stride, first, value_column, ROWS), live, 0.0).T
        rounded = state.to(dtype)
        if matrices is None:
            count = tl.minimum(end - first, CHUNK)
            write, carry = tl.exp2(rate * tl.maximum(count - 1 - place, 0)), tl.exp2(rate * count)
            scores = (tl.dot(queries, keys.T) * remains).to(dtype)
        else:
            entry = (_first_chunk(start, request) + chunk).to(tl.int64) * heads + head
            scores = tl.load(_matrix(matrices, entry, _SCORES))
            solution = tl.load(_matrix(matrices, entry, _SOLUTION))
            recall = tl.load(_factors(factors, entry, _RECALL) + place)
            read = tl.load(_factors(factors, entry, _READ) + place)
            write = tl.load(_factors(factors, entry, _WRITE) + place)
            carry = tl.load(_factors(factors, entry, _CARRY))
            missing = tl.fma(tl.dot(rounded, keys.T), recall[None, :], values.to(tl.float32))
            values = tl.dot(missing.to(dtype), solution.T)
        result = tl.dot(values.to(dtype), scores.T, tl.dot(rounded, queries.T) * read[None, :])
        state = tl.dot((values * write[None, :]).to(dtype), keys, state * carry)
        tl.store(_tile(out, out_stride, first, value_column, ROWS), result.to(dtype).T, live)
    tl.store(stored, state)
