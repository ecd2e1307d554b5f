"""How much of the logits `linear_logprobs` holds at a time."""

from typing import NamedTuple

import torch

from truewarp.ops.gpu import ceil_div


class _Limits(NamedTuple):
    # The forward needs whole rows, and takes as many as fit in this many bytes.
    forward_bytes: int
    # The backward's tile.
    rows: int
    columns: int


# 600 MiB hold 1,024 rows of Qwen's logits. With 132 x 64 columns, the backward's three products each come to
# nearly whole waves on the 132 multiprocessors of an H100 or H200.
_LIMITS = {"cuda": _Limits(600 << 20, 8192, 8448), "cpu": _Limits(64 << 20, 1024, 2048)}
# Hopper's product works on pairs of tiles of 128 rows.
_ROW_UNIT = 256


def _cut(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def forward_chunks(rows: int, vocabulary: int, device: torch.device) -> list[slice]:
    fitting = _LIMITS[device.type].forward_bytes // (4 * vocabulary)
    return _cut(rows, fitting // _ROW_UNIT * _ROW_UNIT or fitting)


def backward_rows(rows: int, device: torch.device) -> list[slice]:
    """The chunks are about equal, because a short one costs as much accumulation as a long one."""
    most = _LIMITS[device.type].rows
    chunks = ceil_div(rows, most)
    return _cut(rows, min(most, ceil_div(rows, _ROW_UNIT * chunks) * _ROW_UNIT))


def backward_columns(vocabulary: int, device: torch.device) -> list[slice]:
    return _cut(vocabulary, _LIMITS[device.type].columns)
