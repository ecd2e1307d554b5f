"""Spreads attention over the GPU. The key tile shows in the bits, so it alone must ignore the batch."""

from typing import NamedTuple

import torch

from truewarp.ops.gpu import Gpu, ceil_div

WORKSPACE_LIMIT = 256 << 20


def pad_head(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length())


class Sizes(NamedTuple):
    tokens: int
    requests: int
    kv_heads: int
    group: int
    # Guesses at the longest request's.
    queries: int
    keys: int
    # The floats that a part stores for one head: padded values, the top, the mass, and two more to align.
    record: int

    def full_tiles(self, rows: int) -> int:
        return self.tokens * self.group // rows * self.kv_heads

    def ragged_tiles(self) -> int:
        return min(self.requests, self.tokens) * self.kv_heads

    def most_parts(self) -> int:
        """Enough for either kernel's segments, if the workspace holds them. Any number is right."""
        part_bytes = self.tokens * self.kv_heads * self.group * self.record * 4
        segments = min(ceil_div(self.keys, 256), ceil_div(self.keys, 1024) + 2)
        return max(min(segments, WORKSPACE_LIMIT // part_bytes), 1)


class Spread(NamedTuple):
    """How the Hopper kernel cuts a batch into items of work. See hopper/work_list.cuh."""

    # Tiles of 128 query rows, or else of 32.
    wide: bool
    # A request is split into at most this many parts, of which the first keeps at least `lead_keys`.
    parts: int
    lead_keys: int
    # Whether a block that finishes an item draws the next from a counter, which costs a launch to clear.
    ticketed: bool


def spread_on_hopper(sizes: Sizes, gpu: Gpu, *, trees: bool = False, quantized: bool = False) -> Spread:
    wide, full_tiles = sizes.queries * sizes.group > 32, sizes.full_tiles(128)
    if trees and 2 * full_tiles < gpu.multiprocessors:
        wide = False  # An item reads the last keys once for each of its nodes, so fewer nodes end sooner.
    waves = max(full_tiles, sizes.ragged_tiles()) / gpu.multiprocessors
    # Splitting evens out ragged lengths, and costs a store and a load of each part. The more items there
    # are already, the longer each may be. A quantised cache's keys pass about twice as quickly.
    lead_keys = 1024 if wide else 512 << min(int(waves * (1 + quantized)).bit_length(), 3)
    busy_unsplit = wide and 2 * full_tiles >= gpu.multiprocessors
    parts = 1 if busy_unsplit or sizes.keys <= lead_keys else sizes.most_parts()
    return Spread(wide, parts, lead_keys, ticketed=waves * parts > 1)


class Tile(NamedTuple):
    """A Triton kernel's."""

    rows: int
    keys: int
    warps: int
    stages: int


def choose_tile(padded_dim: int, dtype: torch.dtype, gpu: Gpu) -> Tile:
    """Every tile of one head size and dtype gives each warp 16 whole rows, and so one order of summation."""
    if dtype == torch.float32:
        return Tile(16, 16, warps=4, stages=1)
    if not gpu.is_hopper:
        return Tile(64, 64 if padded_dim <= 64 else 32, warps=4, stages=2 if padded_dim <= 128 else 1)
    return Tile(64, 32, warps=4, stages=3) if padded_dim > 128 else Tile(64, 64, warps=4, stages=2)


def choose_split(sizes: Sizes, tile: Tile, gpu: Gpu) -> tuple[int, int]:
    """Return how many parts a request's segments may be stored in, and how many programs share them."""
    full_tiles, ragged_tiles, parts = sizes.full_tiles(tile.rows), sizes.ragged_tiles(), sizes.most_parts()
    # Decode waits on memory and gains from a surplus of programs. Prefill pays for each part that it stores.
    wanted = gpu.multiprocessors * (8 if full_tiles <= ragged_tiles else 1)
    workers = min(parts, wanted // max(full_tiles, ragged_tiles, 1))
    return (parts, workers) if workers > 1 else (1, 1)


def choose_backward_tiles(padded_dim: int, dtype: torch.dtype, gpu: Gpu) -> tuple[Tile, Tile]:
    """Return the tiles for the queries' gradients, and for those of the keys and values."""
    if dtype == torch.float32:
        return Tile(16, 16, warps=4, stages=1), Tile(16, 16, warps=4, stages=1)
    if not gpu.is_hopper:
        if padded_dim > 128:
            return Tile(32, 32, warps=4, stages=1), Tile(32, 32, warps=8, stages=1)
        return Tile(64, 32, warps=4, stages=2), Tile(32, 64, warps=4, stages=2)
    if padded_dim > 128:
        return Tile(64, 32, warps=8, stages=2), Tile(32, 64, warps=8, stages=2)
    return Tile(128, 64, warps=8, stages=3), Tile(64, 128, warps=8, stages=3)
