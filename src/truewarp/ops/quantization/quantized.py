"""The one type of quantised weights and activations."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truewarp.ops.checks import FLOATS, refuse_gradients
from truewarp.ops.quantization.formats import FORMATS, find_format

_TENSORS = ("values", "scales", "zeros", "order", "global_scales")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """A tensor [..., rows, columns] of `dtype`, stored in `format`. Parts that do not fit are refused.

    Every format packs within a row, so `values` has the tensor's own leading dimensions. `block` is the
    rows and columns that share an entry of `scales` and of `zeros`, where 0 means all. Stored column `i`
    is the tensor's column `order[i]`. `global_scales`, [..., rows, 1], multiply the scales of their rows.
    With `hadamard`, each run of 32 columns was rotated first.
    """

    format: str
    dtype: torch.dtype
    values: Tensor
    scales: Tensor | None = None
    _: dataclasses.KW_ONLY
    zeros: Tensor | None = None
    block: tuple[int, int] = (1, 0)
    order: Tensor | None = None
    global_scales: Tensor | None = None
    hadamard: bool = False

    def __post_init__(self) -> None:
        known = find_format(self.format)
        if self.dtype not in FLOATS:
            raise TypeError(f"dtype must be {' or '.join(map(str, FLOATS))}, not {self.dtype}")
        if not isinstance(self.values, Tensor) or not self.values.dim():
            raise TypeError("values must be a tensor with at least one dimension")
        if self.values.shape[-1] % known.stored:
            raise ValueError(
                f"values must have a multiple of {known.stored} columns in {self.format}, "
                f"not {self.values.shape[-1]}"
            )
        if not isinstance(self.hadamard, bool):
            raise TypeError(f"hadamard must be True or False, not {type(self.hadamard).__name__}")
        known.check(self)
        refuse_gradients(values=self.values, scales=self.scales, global_scales=self.global_scales)

    @property
    def shape(self) -> torch.Size:
        known = FORMATS[self.format]
        return torch.Size((*self.values.shape[:-1], self.values.shape[-1] // known.stored * known.elements))

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors_of(self).values())

    def to(self, device: torch.device | str) -> "Quantized":
        if isinstance(device, torch.dtype):
            raise TypeError(f"a Quantized can only change its device; for floats in {device}, dequantize it")
        return map_parts(lambda tensor: tensor.to(device), self)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> "Quantized":
        """Select rows of a matrix, or matrices of a stack."""
        height, rank = self.block[0], self.values.dim()
        if isinstance(index, tuple):
            cuts_blocks = len(index) >= rank - (height != 1) or any(each is ... for each in index)
        else:
            cuts_blocks = rank == 1
        if cuts_blocks:
            raise IndexError("an index may select matrices or rows, but not elements that share a scale")
        values = self.values[index]
        scaled: Any = index
        if rank == 2 and height > 1:
            start, stop, step = index.indices(len(self)) if isinstance(index, slice) else (0, 0, 0)
            if step != 1 or start % height:
                raise ValueError(f"rows that share scales can only be sliced from a multiple of {height}")
            scaled = slice(start // height, -(-stop // height))
        elif rank == 2 and height == 0:
            scaled = 0 if values.dim() == 1 else slice(None)
        parts = {name: getattr(self, name) for name in ("scales", "zeros")}
        chosen = {name: part[scaled] for name, part in parts.items() if part is not None}
        if self.global_scales is not None:
            chosen["global_scales"] = self.global_scales[index]
        return dataclasses.replace(self, values=values, **chosen)

    def __repr__(self) -> str:
        return (
            f"Quantized({self.format}, {list(self.shape)}, block={self.block}, {self.dtype}, {self.device})"
        )


def tensors_of(quantized: Quantized) -> dict[str, Tensor]:
    return {name: part for name in _TENSORS if (part := getattr(quantized, name)) is not None}


def map_parts(change: Callable[[Tensor], Tensor], quantized: Quantized) -> Quantized:
    changed: dict[str, Any] = {name: change(part) for name, part in tensors_of(quantized).items()}
    return dataclasses.replace(quantized, **changed)
