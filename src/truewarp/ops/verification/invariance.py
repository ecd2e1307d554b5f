"""The invariances that every operator shares, and the comparison of raw bits."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from truewarp.ops.verification.suite import Call, Comparisons, Outputs
from truewarp.ops.verification.views import LAYOUTS

# Kernels choose their tiles and blocks by the number of rows, at powers of two.
ROW_COUNTS = (1, *(count + extra for count in (2**power for power in range(1, 13)) for extra in (0, 1)))
_CHUNK = 255
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def difference(got: Sequence[Tensor], expected: Sequence[Tensor]) -> str | None:
    """Say where the raw bits differ, if they do. To this, -0 is not 0 and a NaN can equal a NaN."""
    for index, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
            return (
                f"output {index} is {ours.dtype} {list(ours.shape)}, not {theirs.dtype} {list(theirs.shape)}"
            )
        bits = _INTEGERS[ours.element_size()]
        differs = ours.detach().view(bits) != theirs.detach().view(bits)
        if differs.any():
            first = tuple(differs.nonzero()[0].tolist())
            return (
                f"output {index} differs in {int(differs.sum()):,} of {differs.numel():,} values; "
                f"at {list(first)} it is {ours[first].item():.9g}, not {theirs[first].item():.9g}"
            )
    return None


def select(outputs: Outputs, rows: slice | Tensor) -> Outputs:
    return tuple(output[rows] for output in outputs)


def in_any_batch(call: Call) -> Comparisons:
    """A row's bits depend on neither the number of rows nor its place among them."""
    whole = call()
    total = len(whole[0])

    def only(rows: slice | Tensor) -> Outputs:
        return call.only(rows)()

    yield "a second run", call(), whole
    order = call.draw.permutation(total)
    yield "permuted rows", only(order), select(whole, order)
    chunks = [only(slice(start, start + _CHUNK)) for start in range(0, total, _CHUNK)]
    yield f"chunks of {_CHUNK}", [torch.cat(parts) for parts in zip(*chunks, strict=True)], whole
    for count in (count for count in ROW_COUNTS if count < total):
        for start in (0, (total - count) // 3, total - count):
            rows = slice(start, start + count)
            yield f"{count} rows from row {start}", only(rows), select(whole, rows)


def in_any_layout(call: Call) -> Comparisons:
    """A view gives the bits of its contiguous copy."""
    contiguous = call()
    for layout in LAYOUTS:
        yield f"{layout.__name__} views", call.map(layout)(), contiguous


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def on_any_threads(call: Call) -> Comparisons:
    if call.draw.device.type != "cpu":
        return
    usual = call()
    for count in (1, 3):
        with _threads(count):
            outputs = call()
        yield f"{count} threads", outputs, usual


# What a case with many rows, or with long ones, is there to show.
SCHEDULES = (in_any_batch, on_any_threads)
