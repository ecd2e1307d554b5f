"""Draws the masks of attention's cases, and holds the invariances that only masks have."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truewarp.ops.verification.suite import Arguments, Call, Comparisons, Draw


def _ranges(draw: Draw, kind: str, queries: int, keys: int) -> Tensor:
    if kind == "scattered":  # Some are empty, and some reach past either end of the keys.
        starts = draw.integers(-keys // 4 - 1, keys + 1, queries)
        return torch.stack([starts, starts + draw.integers(-2, keys // 2 + 3, queries)], 1)
    position = torch.arange(keys - queries, keys, device=draw.device)
    return torch.stack([position // 300 * 300, torch.clamp(position + 1, min=100)], 1)


def _tree(draw: Draw, nodes: int) -> Tensor:
    """Each node follows one of the last three, so the tree is both deep and branched."""
    return (torch.arange(nodes, device=draw.device) - draw.integers(1, 4, nodes)).clamp(min=-1)


def draw_masks(
    draw: Draw,
    requests: Sequence[tuple[int, int]],
    heads: int,
    *,
    sinks: bool = False,
    ranges: str | None = None,
    trees: bool = False,
    **options: Any,
) -> Arguments:
    """`ranges` is "scattered", or "documents": of 300 tokens each, the first with a prefix that all see."""
    if sinks:
        options["sinks"] = draw.normal(heads, scale=3.0)
    if ranges:
        options["key_ranges"] = torch.cat(
            [_ranges(draw, ranges, *request) for request in [(0, 0), *requests]]
        )
    if trees:
        options["parents"] = torch.cat([_tree(draw, queries) for queries, _ in [(0, 0), *requests]]).int()
    return options


def each_node_as_decoded(call: Call) -> Comparisons:
    """Give each node of a packed call a request of its own, whose keys are the prefix and its path."""
    parents, keys = call["parents"].tolist(), []
    spans = (itertools.pairwise(call[name].tolist()) for name in ("cu_seqlens_q", "cu_seqlens_k"))
    for (first_token, end_token), (first_key, end_key) in zip(*spans, strict=True):
        first_node = end_key - (end_token - first_token)
        paths = {-1: list(range(first_key, first_node))}
        for node, parent in enumerate(parents[first_token:end_token]):
            paths[node] = [*paths[parent], first_node + node]
            keys.append(paths[node])
    indices = call["parents"].new_tensor
    rows = indices([key for path in keys for key in path])
    decoded = call(
        k=call["k"][rows],
        v=call["v"][rows],
        cu_seqlens_q=indices(range(len(keys) + 1)),
        cu_seqlens_k=indices([0, *itertools.accumulate(map(len, keys))]),
        parents=None,
    )
    yield "each path decoded plainly", call(), decoded


def window_as_ranges(call: Call) -> Comparisons:
    queries, keys = (call[name].diff() for name in ("cu_seqlens_q", "cu_seqlens_k"))
    tokens = torch.arange(len(call["q"]), device=queries.device)
    ends = tokens + 1 + (keys - call["cu_seqlens_q"][1:]).repeat_interleave(queries)
    ranges = torch.stack([ends - call["window"], ends], 1)
    yield "the window's ranges", call(window=None, causal=False, key_ranges=ranges), call()
    yield "a window that hides nothing", call(window=1 << 40), call(window=None)
