import dataclasses
from typing import Any

import torch

from truewarp.ops.activation import gated_activation
from truewarp.ops.gemm import gated_linear, linear
from truewarp.ops.grouped_gemm import grouped_linear
from truewarp.ops.grouped_gemm.cases import as_each_expert_alone, draw_offsets, in_any_groups
from truewarp.ops.lookup import embedding
from truewarp.ops.quantization import Quantized, dequantize, quantize
from truewarp.ops.verification.invariance import SCHEDULES, in_any_batch, in_any_layout
from truewarp.ops.verification.suite import BF16, FP16, Arguments, Call, Case, Comparisons, Draw, Suite
from truewarp.ops.verification.views import misaligned


def _weight(
    draw: Draw, *shape: int, format: str = "uint4", ordered: bool = False, **options: Any
) -> Quantized:
    # Runs of columns differ in size and in mean, so that a neighbour's scale or zero would show.
    runs = (*shape[:-1], shape[-1] // 16, 1)
    weights = draw.normal(*runs[:-1], 16) * draw.normal(*runs) + draw.normal(*runs, scale=0.5)
    weight = quantize(weights.flatten(-2) * shape[-1] ** -0.5, format, **options)
    return dataclasses.replace(weight, order=draw.permutation(shape[-1]).int()) if ordered else weight


def _make_gated(
    draw: Draw, rows: int, n: int, k: int, bias: bool = False, kind: str = "silu", **weight: Any
) -> Arguments:
    return {
        "x": draw.normal(rows, k),
        "weight": _weight(draw, n, k, **weight),
        "bias": draw.normal(n) if bias else None,
        "kind": kind,
    }


def _make(draw: Draw, fp32_out: bool = False, fp8_x: bool = False, **sizes: Any) -> Arguments:
    operands = _make_gated(draw, **sizes)
    del operands["kind"]
    if fp8_x:
        operands["x"] = quantize(operands["x"], "fp8", block=(1, 128))
    return operands | {"out_dtype": torch.float32 if fp32_out else None}


def _make_grouped(
    draw: Draw, rows: int, experts: int, n: int, k: int, gate: str | None = None, **weight: Any
) -> Arguments:
    busy = weight.pop("busy", None)
    return {
        "x": draw.normal(rows, k),
        "weight": _weight(draw, experts, n, k, **weight),
        "offsets": draw_offsets(draw, rows, experts, busy),
        "gate": gate,
        "out_dtype": None if gate else torch.float32,
    }


def _make_lookup(draw: Draw, rows: int, n: int, k: int, **weight: Any) -> Arguments:
    return {"tokens": draw.integers(-2, n + 2, rows), "weight": _weight(draw, n, k, **weight)}


def has_the_decoded_weights(call: Call) -> Comparisons:
    """Rows of the identity pick out single weights, which must be exactly those of `dequantize`."""
    weights = dequantize(call["weight"])
    identity = torch.eye(weights.shape[1], dtype=weights.dtype, device=weights.device)
    # Adding zero makes -0 into 0, as the sum does.
    yield "the identity", call(x=identity, bias=None, out_dtype=None), (weights.T + 0,)


def split_along_n(call: Call) -> Comparisons:
    (whole,), weight, bias = call(), call["weight"], call["bias"]
    cut = max(weight.block[0], 1) * (len(weight) // 3 // max(weight.block[0], 1))
    for columns in (slice(0, cut), slice(cut, len(weight))):
        part = call(weight=weight[columns], bias=None if bias is None else bias[columns])
        yield f"columns {columns.start} to {columns.stop}", part, (whole[:, columns],)


def as_on_other_gpus(call: Call) -> Comparisons:
    """Hopper's copy engine cannot read a misaligned `x`, so that call goes to the portable kernel."""
    yield "a misaligned x", call.map(misaligned, ("x",))(), call()


def _rounded_once(call: Call) -> Comparisons:
    yield "rounding the fp32 output", call(out_dtype=None), (call()[0].to(call.draw.dtype),)


def _as_its_parts(call: Call) -> Comparisons:
    product = linear(call["x"], call["weight"], call["bias"])
    yield "linear and gated_activation", call(), (gated_activation(product, kind=call["kind"]),)


def _as_dequantized(call: Call) -> Comparisons:
    yield "the whole table", call(), (embedding(call["tokens"], dequantize(call["weight"])),)


_HALVES: dict[str, Any] = {"dtypes": BF16, "gpu_dtypes": BF16 + FP16}
_GPU: dict[str, Any] = {"dtypes": (), "gpu_dtypes": BF16, "small": False}
# The kernels' step of 256 columns divides none of these.
_LAYOUTS: dict[str, dict[str, Any]] = {
    "uint4 by 32": {"k": 576, "block": (1, 32)},
    "uint4 by 64": {"k": 576, "block": (1, 64)},
    "uint4 by 128": {"k": 640, "block": (1, 128)},
    "uint4 by rows": {"k": 320, "block": (1, 0)},
    "uint4 in another order": {"k": 320, "ordered": True},
    "uint2": {"k": 576, "format": "uint2", "block": (1, 32)},
    "uint8": {"k": 576, "format": "uint8"},
    "int8 by rows": {"k": 320, "format": "int8"},
    "int8 with zeros": {"k": 320, "format": "int8", "block": (1, 32), "zeros": True},
    "fp8 by blocks": {"k": 576, "format": "fp8", "block": (128, 128)},
    "fp8 with one scale": {"k": 64, "format": "fp8", "block": (0, 0)},
    "nvfp4": {"k": 320, "format": "nvfp4"},
    "mxfp4": {"k": 320, "format": "mxfp4"},
    # Hopper's own kernel takes a K that is a multiple of 64. These rows start off a 16-byte boundary, or end
    # within a group of scales.
    "odd uint2": {"k": 288, "format": "uint2"},
    "odd int8": {"k": 336, "format": "int8", "block": (1, 32)},
    "odd nvfp4": {"k": 272, "format": "nvfp4"},
}
_FORMATS = ("uint2", "uint4", "uint8", "int8", "fp8", "nvfp4", "mxfp4")
_SUMS: dict[str, Any] = {"bias": True, "fp32_out": True}
_LONG: dict[str, Any] = {"rows": 1100, "n": 2100, "k": 8512, **_GPU, **_SUMS}

_CASES = [
    Case("whole tiles", typical=True, **_HALVES, rows=48, n=256, k=512, bias=True),
    Case("views", in_any_layout, _rounded_once, **_HALVES, rows=37, n=83, k=320, **_SUMS),
    Case("fp8 activations", in_any_batch, **_HALVES, rows=19, n=83, k=384, fp8_x=True, **_SUMS),
    *(
        Case(name, has_the_decoded_weights, as_on_other_gpus, **_HALVES, rows=13, n=139, **_SUMS, **layout)
        for name, layout in _LAYOUTS.items()
    ),
    Case("many rows", *SCHEDULES, split_along_n, small=False, dtypes=FP16, rows=300, n=45, k=1344, **_SUMS),
    # At one number of rows or another, these reach every width, with and without clusters.
    *(
        Case(f"long sums in {name}", in_any_batch, split_along_n, as_on_other_gpus, **_LONG, format=name)
        for name in _FORMATS
    ),
    Case("a vocabulary", in_any_batch, split_along_n, **_GPU, rows=2200, n=50_257, k=1152, **_SUMS),
]
_GATED_CASES = [
    Case("whole tiles", _as_its_parts, typical=True, **_HALVES, rows=48, n=256, k=512),
    Case("odd sizes", _as_its_parts, as_on_other_gpus, **_HALVES, rows=5, n=406, k=576, bias=True),
    Case("shared scales", _as_its_parts, **_HALVES, rows=5, n=400, k=256, format="fp8", block=(128, 128)),
    Case("another kind", _as_its_parts, **_HALVES, rows=5, n=64, k=64, kind="gelu_tanh"),
    Case("many rows", _as_its_parts, in_any_batch, **_GPU, rows=1100, n=6160, k=2112, bias=True),
]
_ALONE = as_each_expert_alone
_EXPERTS: dict[str, Any] = {"rows": 45, "experts": 5, "n": 144, "k": 320, **_HALVES}
_MANY: dict[str, Any] = {"rows": 4500, "experts": 24, "n": 1040, "k": 1088, **_GPU}
_GROUPED_CASES = [
    Case("several experts", _ALONE, as_on_other_gpus, typical=True, **_EXPERTS),
    Case("gated", _ALONE, gate="silu", format="fp8", block=(128, 128), **_EXPERTS),
    Case("one expert has all", _ALONE, format="nvfp4", busy=[3], **_EXPERTS),
    Case("many tiles", _ALONE, in_any_groups, as_on_other_gpus, **_MANY),
    Case("many gated tiles", _ALONE, in_any_groups, gate="silu", format="int8", **_MANY),
]
_LOOKUP_CASES = [
    Case("uint4", _as_dequantized, in_any_layout, typical=True, rows=37, n=50, k=576),
    Case("uint2 in another order", _as_dequantized, rows=37, n=50, k=96, format="uint2", ordered=True),
    Case("many rows", in_any_batch, small=False, dtypes=BF16, rows=1100, n=50, k=64, format="uint8"),
]


_SUITE: dict[str, Any] = {"differentiable": False}
SUITES = [
    Suite(linear, _make, _CASES, per_row=("x",), label="weight_only_linear", **_SUITE),
    Suite(gated_linear, _make_gated, _GATED_CASES, per_row=("x",), label="weight_only_gated", **_SUITE),
    Suite(grouped_linear, _make_grouped, _GROUPED_CASES, label="weight_only_grouped", **_SUITE),
    Suite(embedding, _make_lookup, _LOOKUP_CASES, per_row=("tokens",), label="packed_embedding", **_SUITE),
]
