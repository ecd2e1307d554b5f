"""Which keys a query sees, in Triton. Every mask comes down to a range of positions for each query.

A request is (first token, queries, keys). A mask that is None is compiled out.
"""

import triton
import triton.language as tl


@triton.jit
def _parent(parents, node):
    """Among its request's queries, or -1 for the prefix. It comes before the node, so every climb ends."""
    stored = tl.load(parents + tl.maximum(node, 0))
    return tl.maximum(tl.minimum(stored, node - 1), -1).to(tl.int32)


@triton.jit
def key_range(query, request, window, key_ranges, parents, CAUSAL: tl.constexpr):
    """Return the starts and ends for some of a request's queries. Those past its last count as its last."""
    first_token, query_count, key_count = request
    query = tl.minimum(query, query_count - 1)
    depth = query
    if parents is not None:
        depth, node = tl.full(query.shape, -1, tl.int32), query
        while tl.max(node) >= 0:
            depth += (node >= 0).to(tl.int32)
            node = _parent(parents + first_token, node)
    starts = tl.zeros_like(query)
    ends = tl.maximum(key_count - query_count + 1 + depth, 0) if CAUSAL else starts + key_count
    if window is not None:
        starts = tl.maximum(ends - window, 0)
    if key_ranges is not None:
        given = key_ranges + 2 * (first_token + query).to(tl.int64)
        starts = tl.maximum(tl.minimum(tl.load(given), key_count), starts).to(tl.int32)
        ends = tl.maximum(tl.minimum(tl.load(given + 1), ends), 0).to(tl.int32)
    return starts, ends


@triton.jit
def span_of_any(starts, ends):
    """Return the least range that holds all of these."""
    reach = tl.max(tl.where(starts < ends, ends, 0))
    return tl.min(tl.where(starts < ends, starts, reach)), reach


@triton.jit
def along_path(position, path):
    """Return which of the request's keys a tree's node finds at each position: its ancestors, by depth."""
    parents, node, end, prefix = path
    key, own = position, end - 1
    while node >= 0:
        key = tl.where(position == own, prefix + node, key)
        node, own = _parent(parents, node), own - 1
    return key
