"""Chooses the Triton GEMM's tile. The choice follows the batch, and changes only the time."""

from typing import NamedTuple

import torch

from truewarp.ops.gpu import Gpu, ceil_div


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    transposed: bool = False


FP32 = Tile(32, 64, 32, warps=4, stages=2)
PORTABLE = Tile(64, 64, 64, warps=4, stages=3)

# From the smallest to the largest, which does the most work for each byte that it loads.
HOPPER = (
    Tile(16, 64, 128, warps=4, stages=8, transposed=True),
    Tile(32, 64, 128, warps=4, stages=6, transposed=True),
    Tile(64, 64, 128, warps=4, stages=6),
    Tile(128, 64, 64, warps=4, stages=6),
    Tile(128, 128, 64, warps=8, stages=6),
    Tile(128, 256, 64, warps=8, stages=4),
)


def choose(rows: int, columns: int, dtype: torch.dtype, gpu: Gpu) -> Tile:
    """Return the smallest tile whose programs all run at once, or else the largest that the rows fill."""
    if dtype == torch.float32:
        return FP32
    if not gpu.is_hopper:
        return PORTABLE
    chosen = HOPPER[0]
    for larger in HOPPER[1:]:
        one_wave = ceil_div(rows, chosen.m) * ceil_div(columns, chosen.n) <= gpu.multiprocessors
        if one_wave or 2 * rows <= larger.m:
            break
        chosen = larger
    return chosen
