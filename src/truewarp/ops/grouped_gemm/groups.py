"""Which rows each expert owns. The kernels follow the same rule, in truewarp/cuda/groups.cuh."""

import itertools
from collections.abc import Iterator

from torch import Tensor


def spans(offsets: Tensor, rows: int) -> Iterator[tuple[int, slice]]:
    """Yield each expert that has rows, and its rows. This reads `offsets`, so it waits for a GPU."""
    bounds = itertools.accumulate((min(max(offset, 0), rows) for offset in offsets.tolist()), max)
    for expert, (first, end) in enumerate(itertools.pairwise(bounds)):
        if first < end:
            yield expert, slice(first, end)


def most_tiles_down(rows: int, experts: int, tile_rows: int) -> int:
    """Each expert that has rows may end in a tile of only one."""
    busy = min(experts, rows)
    return busy + (rows - busy) // tile_rows
