from typing import Any

import torch
from torch import Tensor

from truewarp.ops.activation import gated_activation
from truewarp.ops.gemm import gated_linear, linear
from truewarp.ops.gguf_blocks.layouts import LAYOUTS
from truewarp.ops.gguf_blocks.synthetic import random_blocks
from truewarp.ops.grouped_gemm import grouped_linear
from truewarp.ops.grouped_gemm.cases import as_each_expert_alone, draw_offsets, in_any_groups
from truewarp.ops.lookup import embedding
from truewarp.ops.quantization import Quantized, dequantize
from truewarp.ops.verification.invariance import SCHEDULES, in_any_batch, in_any_layout
from truewarp.ops.verification.suite import BF16, FP16, Arguments, Call, Case, Comparisons, Draw, Suite
from truewarp.ops.weight_only.cases import as_on_other_gpus, has_the_decoded_weights, split_along_n

_HALVES = BF16 + FP16


def _weight(draw: Draw, format: str, *shape: int) -> Quantized:
    return random_blocks(draw, format, *shape, scale=shape[-1] ** -0.5)


def _make_gated(draw: Draw, format: str, rows: int, n: int, k: int, bias: bool = False) -> Arguments:
    return {
        "x": draw.normal(rows, k),
        "weight": _weight(draw, format, n, k),
        "bias": draw.normal(n) if bias else None,
    }


def _make_linear(draw: Draw, fp32_out: bool = False, **sizes: Any) -> Arguments:
    return _make_gated(draw, **sizes) | {"out_dtype": torch.float32 if fp32_out else None}


def _make_grouped(
    draw: Draw, format: str, rows: int, experts: int, n: int, k: int, gate: str | None = None
) -> Arguments:
    return {
        "x": draw.normal(rows, k),
        "weight": _weight(draw, format, experts, n, k),
        "offsets": draw_offsets(draw, rows, experts),
        "gate": gate,
        "out_dtype": None if gate else torch.float32,
    }


def _make_embedding(draw: Draw, format: str, rows: int, width: int, stray: int = 0) -> Arguments:
    return {"tokens": draw.integers(-stray, 101 + stray, rows), "weight": _weight(draw, format, 101, width)}


def _make_dequantize(draw: Draw, format: str, rows: int, width: int) -> Arguments:
    return {"x": _weight(draw, format, rows, width)}


def _as_its_parts(call: Call) -> Comparisons:
    product = linear(call["x"], call["weight"], call["bias"])
    yield "linear and gated_activation", call(), (gated_activation(product),)


def _as_dequantized_rows(call: Call) -> Comparisons:
    table: Tensor = dequantize(call["weight"])
    yield "a dequantised table", call(), (embedding(call["tokens"], table),)


def _depth(format: str, spans: int) -> int:
    """Small blocks also end a row within the kernel's step of 256 columns, and leave its start unaligned."""
    return 256 * spans + 96 * (LAYOUTS[format].elements == 32)


_SUMS: dict[str, Any] = {"small": False, "fp32_out": True}
_GPU: dict[str, Any] = {"dtypes": (), "gpu_dtypes": _HALVES}
_LARGE: dict[str, Any] = {"format": "Q4_K", **_GPU, **_SUMS}
_SMALL: dict[str, Any] = {"gpu_dtypes": _HALVES, "rows": 21, "n": 70, "k": 512, "bias": True}
_LINEAR_CASES = [
    Case("with a bias", typical=True, format="Q4_K", **_SMALL),
    Case("a code book", typical=True, format="IQ3_S", **_SMALL),
    Case("views", in_any_layout, dtypes=BF16, format="Q8_0", rows=21, n=70, k=576, fp32_out=True),
    Case("many rows", *SCHEDULES, split_along_n, dtypes=BF16, format="Q6_K", rows=300, n=50, k=512, **_SUMS),
    Case("a projection", in_any_batch, split_along_n, rows=1100, n=4112, k=4096, **_LARGE),
    Case("long sums", in_any_batch, rows=300, n=1040, k=12_288, **_LARGE),
    *(
        Case(
            name, in_any_batch, has_the_decoded_weights, as_on_other_gpus,
            format=name, rows=150, n=203, k=_depth(name, 5), fp32_out=True, **_GPU,
        )
        for name in LAYOUTS
    ),
]  # fmt: skip
_GATED_CASES = [
    Case("with a bias", _as_its_parts, typical=True, format="Q4_K", **_SMALL),
    Case(
        "many rows",
        _as_its_parts,
        in_any_batch,
        small=False,
        dtypes=BF16,
        format="Q5_0",
        rows=300,
        n=48,
        k=576,
    ),
]
_EXPERTS: dict[str, Any] = {"gpu_dtypes": _HALVES, "experts": 5, "n": 48, "k": 256}
_GROUPED_CASES = [
    Case("gated", as_each_expert_alone, typical=True, format="Q4_K", rows=45, gate="silu", **_EXPERTS),
    Case(
        "many rows", as_each_expert_alone, in_any_groups,
        small=False, dtypes=BF16, format="Q6_K", rows=300, **_EXPERTS,
    ),
]  # fmt: skip
_EMBEDDING_CASES = [
    Case("a table", _as_dequantized_rows, in_any_layout, typical=True, format="Q6_K", rows=37, width=512),
    Case("ids outside the table", _as_dequantized_rows, format="IQ4_NL", rows=67, width=576, stray=50),
    Case("many rows", *SCHEDULES, small=False, dtypes=BF16, format="Q8_0", rows=1100, width=96),
]
_DEQUANTIZE_CASES = [
    Case("a matrix", in_any_layout, typical=True, format="Q4_K", rows=37, width=512),
    Case("many rows", *SCHEDULES, small=False, dtypes=BF16, format="Q5_1", rows=1100, width=96),
    *(
        Case(name, dtypes=(), gpu_dtypes=FP16, format=name, rows=37, width=_depth(name, 3))
        for name in LAYOUTS
    ),
]


def _suite(function: Any, make: Any, cases: list[Case], per_row: tuple[str, ...] = ()) -> Suite:
    return Suite(function, make, cases, per_row, label=f"gguf_{function.__name__}", differentiable=False)


SUITES = [
    _suite(linear, _make_linear, _LINEAR_CASES, ("x",)),
    _suite(gated_linear, _make_gated, _GATED_CASES, ("x",)),
    _suite(grouped_linear, _make_grouped, _GROUPED_CASES),
    _suite(embedding, _make_embedding, _EMBEDDING_CASES, ("tokens",)),
    _suite(dequantize, _make_dequantize, _DEQUANTIZE_CASES, ("x",)),
]
