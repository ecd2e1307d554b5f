"""A quantised weight as the plain arguments that an operator can take."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truewarp.ops.quantization.quantized import Quantized

SCHEMA = (
    "Tensor values, Tensor? scales, Tensor? zeros, Tensor? global_scales, str format, int block_rows, "
    "int block_columns"
)


class Stored(NamedTuple):
    values: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    global_scales: Tensor | None
    format: str
    block_rows: int
    block_columns: int

    @staticmethod
    def of(weight: Quantized) -> "Stored":
        return Stored(
            weight.values, weight.scales, weight.zeros, weight.global_scales, weight.format, *weight.block
        )

    def expert(self, index: int) -> "Stored":
        return self._select(index, index)

    def rows(self, indices: Any) -> "Stored":
        """Return these rows of a matrix, each with scales of its own. If they have them, a slice will do."""
        blocks = indices if self.block_rows == 1 else indices // (self.block_rows or len(self.values))
        return self._select(indices, blocks)._replace(block_rows=1)

    def _select(self, rows: Any, blocks: Any) -> "Stored":
        return self._replace(
            values=self.values[rows],
            scales=None if self.scales is None else self.scales[blocks],
            zeros=None if self.zeros is None else self.zeros[blocks],
            global_scales=None if self.global_scales is None else self.global_scales[rows],
        )


# Returns the weights of a matrix, rounded to the dtype.
Decode = Callable[[Stored, torch.dtype], Tensor]
