"""Rows of the linear with quantised weights and bf16 activations, against cuBLAS and torch's int4 kernel."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator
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
from truewarp.ops.gguf_blocks.layouts import LAYOUTS as GGUF_FORMATS
from truewarp.ops.gguf_blocks.synthetic import random_blocks
from truewarp.ops.quantization.quantized import Quantized, map_parts
from truewarp.ops.verification.suite import Draw
from truewarp.ops.weight_only.packing import unpack

GROUP, BF16, INT4 = "weight_only_linear", "cuBLAS in bf16", "torch's int4 kernel"
FEW_ROWS, FFN = (1, 2, 4, 8, 16), ("gate_up", "down")


@dataclasses.dataclass(frozen=True)
class Weights:
    name: str
    format: str
    block: tuple[int, int] | None = None
    fp8_x: bool = False

    def draw(self, draw: Draw, n: int, k: int) -> Quantized:
        if self.format in GGUF_FORMATS:
            return random_blocks(draw, self.format, n, k, scale=k**-0.5)
        return ops.quantize(draw.normal(n, k, scale=k**-0.5), self.format, block=self.block)


# These have bars, with few rows on the FFN.
JUDGED = (Weights("int4", "uint4", (1, 128)), Weights("Q4_K", "Q4_K"))
_OTHERS = (
    Weights("int4 by groups of 32", "uint4", (1, 32)),
    Weights("int4 with fp8 x", "uint4", (1, 128), fp8_x=True),
    Weights("fp8 by blocks of 128", "fp8", (128, 128)),
    *(Weights(name, name) for name in ("uint2", "uint8", "int8", "nvfp4", "mxfp4")),
)


@dataclasses.dataclass(frozen=True)
class Work:
    weights: Weights
    part: str
    rows: int

    @property
    def shape(self) -> str:
        n, k = projections(QWEN3_8B)[self.part]
        return f"{self.weights.name}, Qwen3-8B {self.part} {n}x{k}, {counted(self.rows)}"

    @property
    def name(self) -> str:
        return f"{GROUP} {self.shape}"

    @property
    def is_judged(self) -> bool:
        return self.weights in JUDGED and self.part in FFN and self.rows in FEW_ROWS


def works() -> Iterator[Work]:
    for weights in JUDGED:
        for part in projections(QWEN3_8B):
            counts = (*FEW_ROWS, 64, 256, 4096) if part in FFN else (1, 16)
            yield from (Work(weights, part, rows) for rows in counts)
    yield from (Work(weights, "gate_up", rows) for weights in _OTHERS for rows in (1, 16, 4096))
    yield from (Work(Weights(name, name), "gate_up", 1) for name in GGUF_FORMATS if name != "Q4_K")


# What a peer calls, its weight's tensors, and our result on the same weight.
_Prepared = tuple[Any, tuple[Tensor, ...], Tensor]


def _in_bf16(x: Any, weight: Quantized) -> _Prepared:
    floats = ops.dequantize(x) if isinstance(x, Quantized) else x
    return functools.partial(functional.linear, floats), (ops.dequantize(weight),), ops.linear(x, weight)


def _in_int4(x: Tensor, given: Quantized) -> _Prepared:
    """It cannot read Q4_K, so it gets those weights in groups of 128, which are fewer bytes."""
    weight: Any = ops.quantize(ops.dequantize(given), "uint4") if given.format != "uint4" else given
    codes = unpack(weight.values, 4)
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    # Its weights are (code - 8) * scale + offset.
    offsets = (8 - weight.zeros.to(x.dtype)) * weight.scales
    terms = torch.stack([weight.scales.T, offsets.T], -1).contiguous()

    def multiply(packed: Tensor, terms: Tensor) -> Tensor:
        return torch._weight_int4pack_mm(x, packed, weight.block[1], terms)

    return multiply, (packed, terms), ops.linear(x, weight)


def measure(work: Work, device: torch.device, ceilings: Ceilings) -> Row:
    row, draw = Row(GROUP, work.shape), Draw(device, torch.bfloat16)
    n, k = projections(QWEN3_8B)[work.part]
    with timing.measuring(device), warnings.catch_warnings(action="ignore"):
        x: Any = draw.normal(work.rows, k)
        x = ops.quantize(x, "fp8") if work.weights.fp8_x else x
        weight = work.weights.draw(draw, n, k)

        def prepare(peer: Any) -> timing.Loop | None:
            function, tensors, ours = peer(x, weight)
            if not _close((ours,), (function(*tensors),)):
                return None
            copies = range(timing.copies_needed(device, sum(tensor.nbytes for tensor in tensors)))
            return timing.loop(
                device, [functools.partial(function, *map(torch.clone, tensors)) for _ in copies]
            )

        peers = [(BF16, _in_bf16), *[(INT4, _in_int4)] * work.is_judged]
        names, loops = zip(*confirmed(row, peers, prepare), strict=True)
        weights = [map_parts(torch.clone, weight) for _ in range(timing.copies_needed(device, weight.nbytes))]
        own = timing.loop(device, [functools.partial(ops.linear, x, each) for each in weights])
        row.seconds, *times = timing.race(device, [own, *loops])
    row.peers = dict(zip(names, times, strict=True))
    moved = x.nbytes + weight.nbytes + 2 * work.rows * n
    least = max(moved / ceilings.copy_bytes_per_second, 2 * work.rows * n * k / ceilings.matmul_flops)
    row.ceiling_share = least / row.seconds
    return row
