"""Spreads attention over the GPU. The key tile shows in the bits, so it alone must ignore the batch."""

from typing import NamedTuple

import torch

from truewarp.ops.gpu import Gpu, ceil_div

WORKSPACE_LIMIT = 256 << 20


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def choose_tile(padded_dim: int, dtype: torch.dtype, queries: int, group: int, gpu: Gpu) -> Tile:
    """Every tile of one head size and dtype gives each warp 16 whole rows, and so one order of summation."""
    if dtype == torch.float32:
        return Tile(16, 16, warps=4, stages=1)
    if not gpu.is_hopper:
        return Tile(64, 64 if padded_dim <= 64 else 32, warps=4, stages=2 if padded_dim <= 128 else 1)
    if padded_dim > 128:
        return Tile(64, 32, warps=4, stages=3)
    return Tile(128, 64, warps=8, stages=3) if queries * group >= 512 else Tile(64, 64, warps=4, stages=2)


def choose_split(
    *, full_tiles: int, ragged_tiles: int, keys: int, bytes_per_part: int, gpu: Gpu
) -> tuple[int, int]:
    """Return how many parts a request's segments may be stored in, and how many programs share them."""
    segments = ceil_div(keys, 256) if keys <= 512 else ceil_div(keys, 1024) + 2
    parts = min(segments, WORKSPACE_LIMIT // bytes_per_part)
    # Decode waits on memory and gains from a surplus of programs. Prefill pays for each part that it stores.
    wanted = gpu.multiprocessors * (8 if full_tiles <= ragged_tiles else 1)
    workers = min(parts, wanted // max(full_tiles, ragged_tiles, 1))
    return (parts, workers) if workers > 1 else (1, 1)


class Spread(NamedTuple):
    """How the Hopper kernel cuts a batch into items of work. See hopper/work_list.cuh."""

    # Tiles of 128 query rows, or else of 32.
    wide: bool
    # A request is split into at most this many parts, of which the first keeps at least `lead_keys`.
    parts: int
    lead_keys: int
    # Whether a block that finishes an item draws the next from a counter, which costs a launch to clear.
    ticketed: bool


def spread_on_hopper(
    tokens: int, requests: int, queries: int, keys: int, group: int, kv_heads: int, part_bytes: int, gpu: Gpu
) -> Spread:
    """`queries` and `keys` are guesses at the longest request's. `part_bytes` is one part's workspace."""
    wide = queries * group > 32
    waves = max(tokens * group // 128, requests) * kv_heads / gpu.multiprocessors
    # Splitting evens out ragged lengths, and costs a store and a load of each part. The more items there
    # are already, the longer each may be.
    lead_keys = 1024 if wide else 512 << min(int(waves).bit_length(), 3)
    parts = 1
    if keys > lead_keys and not (wide and tokens * group // 128 * kv_heads >= gpu.multiprocessors / 2):
        segments = min(ceil_div(keys, 512), ceil_div(keys, 1024) + 2)
        parts = max(min(segments, WORKSPACE_LIMIT // part_bytes), 1)
    return Spread(wide, parts, lead_keys, ticketed=waves * parts > 1)
