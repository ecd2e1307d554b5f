"""Rows of the 8-bit products that do not run on the dense tensor cores, against those that do."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from truewarp import ops
from truewarp.bench import scaled, timing
from truewarp.bench.results import Ceilings, Row
from truewarp.bench.workloads import counted, projections
from truewarp.models.synthetic import QWEN3_8B
from truewarp.ops import native
from truewarp.ops.quantization.quantized import Quantized
from truewarp.ops.scaled_gemm import operands_of
from truewarp.ops.sparse_gemm.packing import unpack
from truewarp.ops.verification.suite import Draw

SPARSE, DP4A, DENSE = "sparse_linear", "dp4a_linear", "truewarp's dense tensor-core kernel"


@dataclasses.dataclass(frozen=True)
class Work:
    group: str
    part: str
    rows: int

    @property
    def shape(self) -> str:
        n, k = projections(QWEN3_8B)[self.part]
        return f"Qwen3-8B {self.part} {n}x{k}, {counted(self.rows)}"


def works() -> list[Work]:
    parts = ("gate_up", "down")
    sparse = itertools.product([SPARSE], parts, (1, 16, 256, 4096))
    return [Work(*each) for each in (*sparse, *itertools.product([DP4A], parts, (1, 16, 1024)))]


def _on_dp4a(x: Quantized, weight: Quantized) -> Tensor:
    out = torch.empty((len(x), len(weight)), dtype=x.dtype, device=x.device)
    native.kernel("dp4a_scaled_linear", x.device, "quantized")(*operands_of(x, weight, None, None), out)
    return out


def _as_dense(weight: Quantized) -> Quantized:
    if weight.format != "fp8_sparse":
        return weight
    return dataclasses.replace(weight, format="fp8", values=unpack(weight.values))


def _unpacking(peer: scaled.Peer) -> scaled.Peer:
    return lambda x, weight: peer(x, _as_dense(weight))


def _dense(x: Quantized, weight: Quantized) -> tuple[timing.Run, Callable[[Tensor], Tensor]]:
    return functools.partial(ops.linear, x, weight), lambda out: out


_CONTESTS: dict[str, tuple[Callable[..., Tensor], str, str, str]] = {
    SPARSE: (ops.linear, "fp8", "fp8_sparse", scaled.SCALED_MM),
    DP4A: (_on_dp4a, "int8", "int8", scaled.INT_MM),
}


def measure(work: Work, device: torch.device, ceilings: Ceilings) -> Row:
    row, draw = Row(work.group, work.shape), Draw(device, torch.bfloat16)
    multiply, x_format, weight_format, in_torch = _CONTESTS[work.group]
    n, k = projections(QWEN3_8B)[work.part]
    with timing.measuring(device), warnings.catch_warnings(action="ignore"):
        x = ops.quantize(draw.normal(work.rows, k), x_format)
        weight = ops.quantize(draw.normal(n, k, scale=k**-0.5), weight_format)
        peers = {name: scaled.PEERS[name] for name in (scaled.BF16, in_torch)} | {DENSE: _dense}
        moved = scaled.race(row, multiply, x, weight, {name: _unpacking(peers[name]) for name in peers})
    row.ceiling_share = moved / ceilings.copy_bytes_per_second / row.seconds
    return row
