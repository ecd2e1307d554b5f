"""How a Triton program finds its place in a packed batch, from offsets that only the device knows."""

import triton
import triton.language as tl


@triton.jit
def load_index(pointer, limit):
    """Load an index that is not to be trusted."""
    return tl.minimum(tl.maximum(tl.load(pointer), 0), limit).to(tl.int32)


@triton.jit
def request_start(request, cu_seqlens_q, requests, tokens):
    """Also serves the two requests without keys, -1 and `requests`, and the end of the latter."""
    stored = load_index(cu_seqlens_q + tl.minimum(tl.maximum(request, 0), requests), tokens)
    return tl.where(request < 0, 0, tl.where(request > requests, tokens, stored))


@triton.jit
def first_tile(request, first_token, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """Leaving one spare tile for each request keeps tiles within requests without a prefix sum."""
    return first_token * GROUP // ROWS + request + 1


@triton.jit
def find_request(tile, cu_seqlens_q, requests, tokens, GROUP: tl.constexpr, ROWS: tl.constexpr):
    low, high = tl.cast(-1, tl.int32), requests
    while low < high:
        middle = (low + high + 1) // 2
        reached = first_tile(middle, load_index(cu_seqlens_q + middle, tokens), GROUP, ROWS) <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
    return low


@triton.jit
def load_channels(rows, stride, wanted, DIM: tl.constexpr, PADDED_DIM: tl.constexpr):
    """Load a head from each of the pointers `rows`, or zeros where `wanted`, if given, is false."""
    channels = tl.arange(0, PADDED_DIM)
    mask = tl.full((1, 1), True, tl.int1) if wanted is None else wanted[:, None]
    if DIM < PADDED_DIM:
        mask = mask & (channels < DIM)[None, :]
    return tl.load(rows[:, None] + channels.to(tl.int64)[None, :] * stride, mask=mask, other=0.0)


@triton.jit
def request_span(request, offsets, requests, total):
    """Return a request's first row and its number of rows, which is 0 for requests -1 and `requests`."""
    first = request_start(request, offsets, requests, total)
    count = tl.maximum(request_start(request + 1, offsets, requests, total) - first, 0)
    return first, tl.where((request >= 0) & (request < requests), count, 0)


@triton.jit
def locate(tile, offsets, requests, total, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """Return a tile's request, that request's first token and number of tokens, and the tile's first row."""
    request = find_request(tile, offsets, requests, total, GROUP, ROWS)
    first = request_start(request, offsets, requests, total)
    count = request_start(request + 1, offsets, requests, total) - first
    return request, first, count, (tile - first_tile(request, first, GROUP, ROWS)) * ROWS


@triton.jit
def find_prompt(request, cu_prompts, prompts, requests):
    """Return the request that holds this one's prompt, which may be itself, and the end of its readers."""
    low, high = tl.cast(-1, tl.int32), prompts
    while low < high:
        middle = (low + high + 1) // 2
        reached = load_index(cu_prompts + middle, requests) <= request
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
    listed = (low >= 0) & (low < prompts)
    prompt = load_index(cu_prompts + tl.maximum(low, 0), requests)
    end = load_index(cu_prompts + tl.minimum(low + 1, prompts), requests)
    return tl.where(listed, prompt, request), tl.where(listed, end, request + 1)


@triton.jit
def store_channels(rows, values, wanted, DIM: tl.constexpr):
    """Store a contiguous head at each of the pointers `rows` that is `wanted`."""
    channels = tl.arange(0, values.shape[1])
    tl.store(rows[:, None] + channels[None, :], values, mask=wanted[:, None] & (channels < DIM)[None, :])
