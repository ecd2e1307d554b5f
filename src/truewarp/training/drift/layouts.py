"""Where a module's tensor keeps its tokens.

Modules pass [rows, tokens, width], [rows, heads, tokens, width], [rows * tokens, width] and more. One shape
cannot tell which, as a head count may equal a length. Two batches of different sizes can.
"""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor


@dataclass(frozen=True)
class Grid:
    """The token positions of one forward: rows of these lengths, padded to the longest."""

    lengths: tuple[int, ...]
    pad_left: bool = True

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The length of each kind of axis that follows the batch."""
        rows, columns = len(self.lengths), max(self.lengths)
        return {"rows": rows, "columns": columns, "flat": rows * columns, "packed": sum(self.lengths)}

    def start(self, axis: str, row: int) -> int:
        """Return the index of a row's first token along a columns, flat or packed axis."""
        if axis == "packed":
            return sum(self.lengths[:row])
        padding = self.sizes["columns"] - self.lengths[row] if self.pad_left else 0
        return padding + (row * self.sizes["columns"] if axis == "flat" else 0)


# Every kind of axis has a pair of lengths of its own in these two.
PROBES = ((7, 5), (5, 4, 2))
_ALIGNED = (["columns"], ["columns", "rows"], ["flat"], ["packed"])


@dataclass(frozen=True)
class Layout:
    # A fixed length, or a key of Grid.sizes.
    axes: tuple[int | str, ...]

    def tokens(self, tensor: Tensor, grid: Grid, row: int) -> Tensor | None:
        """Return one row as [tokens, values], or None if the tensor does not have this layout after all."""
        if tensor.shape != tuple(grid.sizes[axis] if isinstance(axis, str) else axis for axis in self.axes):
            return None
        if "rows" in self.axes:
            tensor = tensor.narrow(self.axes.index("rows"), row, 1)
        (axis,) = {"columns", "flat", "packed"}.intersection(map(str, self.axes))
        start, length = grid.start(axis, row), grid.lengths[row]
        return tensor.movedim(self.axes.index(axis), 0)[start : start + length].reshape(length, -1)


def infer_layout(first: tuple[int, ...], second: tuple[int, ...]) -> Layout | None:
    """Return the layout of a tensor that had these shapes in the two probes, if it has one entry a token."""
    if len(first) != len(second) or 0 in first:
        return None
    one, other = (Grid(lengths).sizes for lengths in PROBES)
    kinds = {(one[kind], other[kind]): kind for kind in one}
    axes = tuple(a if a == b else kinds.get((a, b), "unknown") for a, b in zip(first, second, strict=True))
    return Layout(axes) if sorted(axis for axis in axes if isinstance(axis, str)) in _ALIGNED else None
