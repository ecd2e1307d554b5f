"""Gives the sort its scratch space."""

import torch
from torch import Tensor

from truewarp.ops import native

# Up to this many copies, each one counts those before it for itself, which takes a single launch.
FEW_COPIES = 1024
# More are counted in chunks. Every chunk reads the counts of all, so their number is bounded.
_MAX_CHUNKS = 128


def permute(
    x: Tensor, experts: Tensor, expert_count: int, rows: Tensor, offsets: Tensor, places: Tensor
) -> None:
    kernel, copies = native.kernel("permute", x.device, "experts"), experts.numel()
    if x.device.type == "cpu":
        kernel(x, experts, rows, offsets, places)
        return
    chunks = min(-(-copies // FEW_COPIES), _MAX_CHUNKS)
    chunk_counts = (
        torch.empty((chunks, expert_count), dtype=torch.int32, device=x.device) if chunks > 1 else None
    )
    kernel(x, experts.contiguous(), chunk_counts, rows, offsets, places)
