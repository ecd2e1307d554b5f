"""Rows of the 8-bit linear on Qwen3-8B's projections, against torch's products in 8 bits and in bf16."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from truewarp import ops
from truewarp.bench import timing
from truewarp.bench.operators import _close, confirmed
from truewarp.bench.results import Ceilings, Row
from truewarp.bench.workloads import counted, projections
from truewarp.models.synthetic import QWEN3_8B
from truewarp.ops.quantization.quantized import Quantized, map_parts
from truewarp.ops.verification.suite import Draw

GROUP, SCALED_MM, INT_MM, BF16 = "scaled_linear", "torch _scaled_mm", "torch _int_mm", "cuBLAS in bf16"

_TENSOR, _ROW = (0, 0), (1, 0)
# `_int_mm` refuses 16 rows or fewer, and `_scaled_mm` wants a multiple of 4 with scales in blocks.
_LEAST_INT8_ROWS, _LEAST_BLOCK_ROWS = 32, 4


@dataclasses.dataclass(frozen=True)
class Scaling:
    name: str
    format: str
    x_block: tuple[int, int]
    weight_block: tuple[int, int]
    peers: tuple[str, ...]
    zeros: bool = False


# Each of these is timed on every projection, and has a bar against its one peer.
JUDGED = (
    Scaling("fp8 by rows", "fp8", _ROW, _ROW, (SCALED_MM,)),
    Scaling("fp8 by tensors", "fp8", _TENSOR, _TENSOR, (SCALED_MM,)),
    Scaling("int8 by rows", "int8", _ROW, _ROW, (INT_MM,)),
)
_OTHERS = (
    Scaling("fp8 by blocks of 128", "fp8", (1, 128), (128, 128), (SCALED_MM, BF16)),
    Scaling("fp8 by groups of 128", "fp8", (1, 128), (1, 128), (BF16,)),
    Scaling("fp8 by groups of 64", "fp8", (1, 64), (1, 64), (BF16,)),
    Scaling("int8 with x by groups of 64", "int8", (1, 64), _ROW, (BF16,)),
    Scaling("int8 by groups of 32", "int8", (1, 32), (1, 32), (BF16,)),
    Scaling("int8 by rows with zeros", "int8", _ROW, _ROW, (BF16,), zeros=True),
)


@dataclasses.dataclass(frozen=True)
class Work:
    scaling: Scaling
    part: str
    rows: int

    @property
    def shape(self) -> str:
        n, k = projections(QWEN3_8B)[self.part]
        return f"{self.scaling.name}, Qwen3-8B {self.part} {n}x{k}, {counted(self.rows)}"

    @property
    def name(self) -> str:
        return f"{GROUP} {self.shape}"


def works() -> Iterator[Work]:
    for scaling in JUDGED:
        for part in projections(QWEN3_8B):
            yield from (Work(scaling, part, rows) for rows in (1, 16, 64, 256, 1024, 4096))
    yield from (Work(scaling, "gate_up", rows) for scaling in _OTHERS for rows in (1, 64, 4096))


# A peer arranges its operands, and returns what is timed and what turns that result into ours.
_Prepared = tuple[timing.Run, Callable[[Tensor], Tensor]]
Peer = Callable[[Quantized, Quantized], _Prepared]


def _padded(x: Quantized, rows: int) -> Quantized:
    return x if len(x) >= rows else x[torch.arange(rows, device=x.device) % len(x)]


def _scaled_mm(x: Quantized, weight: Quantized) -> _Prepared:
    padded: Any = _padded(x, _LEAST_BLOCK_ROWS) if x.block[1] else x
    stored: Any = weight
    x_scales, weight_scales = padded.scales.T.contiguous().T if x.block[1] else padded.scales, stored.scales.T
    operands = (padded.values, stored.values.T, x_scales, weight_scales)
    return functools.partial(torch._scaled_mm, *operands, out_dtype=x.dtype), lambda out: out[: len(x)]


def _int_mm(x: Any, weight: Any) -> _Prepared:
    """It leaves int32 sums, and is not charged for scaling them."""
    padded = x if len(x) > 16 else _padded(x, _LEAST_INT8_ROWS)
    run = functools.partial(torch._int_mm, padded.values, weight.values.T)
    return run, lambda sums: sums[: len(x)] * x.scales * weight.scales.T


def _in_bf16(x: Quantized, weight: Quantized) -> _Prepared:
    return functools.partial(functional.linear, ops.dequantize(x), ops.dequantize(weight)), lambda out: out


PEERS = {SCALED_MM: _scaled_mm, INT_MM: _int_mm, BF16: _in_bf16}


def race(
    row: Row, multiply: Callable[..., Tensor], x: Quantized, weight: Quantized, peers: Mapping[str, Peer]
) -> int:
    """Enter in `row` the times of `multiply` and the peers that agree with it. Return the bytes it moves."""
    device, ours = x.device, multiply(x, weight)
    moved = x.nbytes + weight.nbytes + ours.nbytes
    copies = [
        (map_parts(torch.clone, x), map_parts(torch.clone, weight))
        for _ in range(timing.copies_needed(device, moved))
    ]

    def prepare(peer: Peer) -> timing.Loop | None:
        runs, (finish, *_) = zip(*(peer(*operands) for operands in copies), strict=True)
        return timing.loop(device, runs) if _close((ours,), (finish(runs[0]()),)) else None

    names, loops = zip(*confirmed(row, peers.items(), prepare), strict=True)
    own = timing.loop(device, [functools.partial(multiply, *operands) for operands in copies])
    row.seconds, *times = timing.race(device, [own, *loops])
    row.peers = dict(zip(names, times, strict=True))
    return moved


def measure(work: Work, device: torch.device, ceilings: Ceilings) -> Row:
    row, draw, scaling = Row(GROUP, work.shape), Draw(device, torch.bfloat16), work.scaling
    n, k = projections(QWEN3_8B)[work.part]
    with timing.measuring(device), warnings.catch_warnings(action="ignore"):
        x = ops.quantize(
            draw.normal(work.rows, k), scaling.format, block=scaling.x_block, zeros=scaling.zeros
        )
        weight = ops.quantize(draw.normal(n, k, scale=k**-0.5), scaling.format, block=scaling.weight_block)
        moved = race(row, ops.linear, x, weight, {name: PEERS[name] for name in scaling.peers})
    # The matrix ceiling is twice as high in 8 bits.
    least = max(moved / ceilings.copy_bytes_per_second, work.rows * n * k / ceilings.matmul_flops)
    row.ceiling_share = least / row.seconds
    return row
