"""CUDA graphs of the decode step, one for each of a few batch sizes."""

from collections.abc import Callable

import torch
from torch import nn

from truewarp.rollout.batch import Batch
from truewarp.rollout.capture import capture


def bucket(rows: int, max_batch: int) -> int:
    """Round a batch size up to one that has a graph: a power of two up to 32, then a multiple of 32."""
    return min(max_batch, 1 << (rows - 1).bit_length() if rows <= 32 else rows + -rows % 32)


class DecodeGraphs:
    """Captures each size on its first use. Page tables have full width, so a graph serves any lengths."""

    def __init__(self, model: nn.Module, device: torch.device, max_batch: int, table_pages: int) -> None:
        self._model, self._device = model, device
        self._max_batch, self._table_pages = max_batch, table_pages
        self._batches: dict[int, Batch] = {}
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._addresses: list[int] = []
        self._stream = torch.cuda.Stream(device)

    def batch(self, rows: int) -> Batch:
        """Return the buffers of the graph that serves `rows` samples."""
        size = bucket(rows, self._max_batch)
        if size not in self._batches:
            self._batches[size] = Batch(size, size, self._table_pages, self._device)
        return self._batches[size]

    def replay(self, batch: Batch, compute: Callable[[], None]) -> None:
        """Run `compute`, which reads and writes `batch`, through that batch's graph."""
        # A graph sees updates in place, but would go on reading storage that has been replaced.
        if (addresses := _addresses(self._model)) != self._addresses:
            self._graphs.clear()
            self._addresses = addresses
        if batch.rows not in self._graphs:
            self._graphs[batch.rows] = self._capture(compute)
        self._graphs[batch.rows].replay()

    def _capture(self, compute: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # Kernels compile and load on first use, which a capture forbids. Running a step twice is harmless.
        compute()
        # The graphs can share scratch memory in any order, because none leaves a result in it.
        pool = next(iter(self._graphs.values())).pool() if self._graphs else None
        with torch.cuda.stream(self._stream):
            return capture(compute, pool=pool)


def _addresses(module: nn.Module) -> list[int]:
    # This runs on every step, and `module.parameters()` takes several times as long.
    tensors = (*module._parameters.values(), *module._buffers.values())
    addresses = [tensor.data_ptr() for tensor in tensors if tensor is not None]
    for child in module._modules.values():
        if child is not None:
            addresses += _addresses(child)
    return addresses
