from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from truewarp.ops import scaled_gemm
from truewarp.ops.activation import gated_activation
from truewarp.ops.dispatch import use_reference
from truewarp.ops.gemm import gated_linear, linear
from truewarp.ops.gemm.cases import as_in_triton, rounded_in_any_batch
from truewarp.ops.grouped_gemm import grouped_linear
from truewarp.ops.grouped_gemm.cases import as_each_expert_alone, draw_offsets, in_any_groups
from truewarp.ops.quantization.layouts import Block, scales_shape
from truewarp.ops.quantization.quantized import Quantized
from truewarp.ops.scaled_gemm import reference
from truewarp.ops.verification.invariance import SCHEDULES, in_any_batch, in_any_layout
from truewarp.ops.verification.suite import BF16, FP16, FP32, Arguments, Call, Case, Comparisons, Draw, Suite

TENSOR, ROW, SQUARE = (0, 0), (1, 0), (128, 128)


def draw_operand(
    draw: Draw, format: str, block: Block, *shape: int, size: float = 1.0, zeros: bool = False
) -> Quantized:
    """Return codes that fill their range, with scales so unlike that a neighbour's would show."""
    if format == "int8":
        values = draw.normal(*shape, scale=64.0).round_().clamp_(-128, 127).to(torch.int8)
    else:
        values = draw.normal(*shape, scale=64.0).clamp_(-448, 448).to(torch.float8_e4m3fn)
    scales = draw.integers(1 << 20, 1 << 22, *scales_shape(shape, block)) * (size / 64 / (1 << 21))
    points = draw.integers(-128, 128, *scales.shape).to(torch.int8) if zeros else None
    return Quantized(format, draw.dtype, values, scales, zeros=points, block=block)


def _operands(
    draw: Draw, rows: int, n: int, k: int, format: str, blocks: tuple[Block, Block] = (ROW, ROW),
    zeros: bool = False, stack: tuple[int, ...] = (),
) -> Arguments:  # fmt: skip
    return {
        "x": draw_operand(draw, format, blocks[0], rows, k, zeros=zeros),
        "weight": draw_operand(draw, format, blocks[1], *stack, n, k, size=k**-0.5),
    }


def _make_gated(draw: Draw, n: int, bias: bool = False, kind: str = "silu", **sizes: Any) -> Arguments:
    return _operands(draw, n=n, **sizes) | {"bias": draw.normal(n) if bias else None, "kind": kind}


def _make(draw: Draw, n: int, bias: bool = False, fp32_out: bool = False, **sizes: Any) -> Arguments:
    options = {"bias": draw.normal(n) if bias else None, "out_dtype": torch.float32 if fp32_out else None}
    return _operands(draw, n=n, **sizes) | options


def _make_grouped(
    draw: Draw, rows: int, experts: int, gate: str | None = None, fp32_out: bool = False, **sizes: Any
) -> Arguments:
    offsets = draw_offsets(draw, rows, experts)
    options = {"offsets": offsets, "gate": gate, "out_dtype": torch.float32 if fp32_out else None}
    return _operands(draw, rows, stack=(experts,), **sizes) | options


def _torch_sums(x: Tensor, zeros: Tensor | None, weight: Tensor) -> Tensor:
    """The reference sums FP8 exactly, which no product in torch does, least of all on tensor cores."""
    if not x.is_floating_point():
        return reference.exact_sums(x, zeros, weight)
    if not x.is_cuda or torch.cuda.get_device_capability(x.device) < (8, 9):
        return x.float() @ weight.float().T

    def padded(codes: Tensor) -> Tensor:
        margins = (0, -codes.shape[1] % 16, 0, -len(codes) % 16)
        return functional.pad(codes.view(torch.uint8), margins).contiguous().view(codes.dtype)

    one = torch.ones((), device=x.device)
    return torch._scaled_mm(padded(x), padded(weight).T, one, one, out_dtype=torch.float32)[
        : len(x), : len(weight)
    ]


def _in_torch(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def with_torch_sums(*operands: Any) -> Tensor:
        return reference.linear(*operands, sum_span=_torch_sums)

    def plain(**arguments: Any) -> Tensor:
        with mock.patch.object(scaled_gemm._LINEAR, "reference", with_torch_sums):
            return function(**arguments)

    return plain


def _gated_parts(kind: str, **operands: Any) -> Tensor:
    return gated_activation(linear(**operands), kind=kind)


def _grouped_parts(gate: str | None, **operands: Any) -> Tensor:
    product = grouped_linear(**operands)
    return product if gate is None else gated_activation(product, kind=gate)


def _exact(call: Call) -> Comparisons:
    """Without groups, int8 has no rounding but the reference's own."""
    with use_reference():
        expected = call()
    yield "the reference", call(), expected


def split_along_n(call: Call) -> Comparisons:
    (whole,), weight, bias = call(), call["weight"], call["bias"]
    unit = max(weight.block[0], 16)
    cut = len(weight) // 3 // unit * unit
    for columns in (slice(0, cut), slice(cut, len(weight))):
        part = call(weight=weight[columns], bias=None if bias is None else bias[columns])
        yield f"columns {columns.start} to {columns.stop}", part, (whole[:, columns],)


def _as_its_parts(call: Call) -> Comparisons:
    yield "linear and gated_activation", call(), call.invoke(_gated_parts)


# Each of these has its own kernels on Hopper, or its own way through them.
SCALINGS: dict[str, dict[str, Any]] = {
    "int8 rows": {"format": "int8"},
    "int8 rows with zeros": {"format": "int8", "zeros": True},
    "int8 groups by channels": {"format": "int8", "blocks": ((1, 64), ROW)},
    "int8 unlike groups": {"format": "int8", "blocks": ((1, 128), (1, 32))},
    "int8 groups with zeros": {"format": "int8", "blocks": ((1, 32), SQUARE), "zeros": True},
    "fp8 rows": {"format": "fp8"},
    "fp8 blocks": {"format": "fp8", "blocks": ((1, 128), SQUARE)},
    "fp8 groups": {"format": "fp8", "blocks": ((1, 64), (1, 64))},
    "fp8 short groups by a tensor": {"format": "fp8", "blocks": ((1, 32), TENSOR)},
}
_INT8, _ZEROS, _FP8, _BLOCKS = (
    SCALINGS[name] for name in ("int8 rows", "int8 rows with zeros", "fp8 rows", "fp8 blocks")
)
# A 16-bit output would hide nearly every change in the order of a sum.
_SUMS: dict[str, Any] = {"small": False, "fp32_out": True, "dtypes": BF16}
_ONE: dict[str, Any] = {"dtypes": BF16}
_TWO: dict[str, Any] = {"dtypes": BF16 + FP16}
_GPU: dict[str, Any] = {"small": False, "dtypes": (), "gpu_dtypes": BF16}
_MANY_ROWS: dict[str, Any] = {"rows": 300, "n": 56, "k": 200, **_SUMS}
_ODD: dict[str, Any] = {"rows": 37, "n": 203, "k": 331, "bias": True}
# SmolLM2's width is four and a half of Hopper's chunks.
_RAGGED: dict[str, Any] = {"rows": 37, "n": 272, "k": 576, "bias": True}
# At one number of rows or another, these reach every tile. None divides a size.
_MANY_PLANS: dict[str, dict[str, Any]] = {
    "narrow tiles": {"rows": 2100, "n": 1040, "k": 3136},
    "middling tiles": {"rows": 1100, "n": 4112, "k": 2112},
    "wide tiles": {"rows": 2100, "n": 6160, "k": 1088, "bias": True},
}

_CASES = [
    Case("whole tiles", _exact, typical=True, rows=48, n=256, k=512, **_INT8),
    Case("odd sizes", typical=True, dtypes=FP16, **_ODD, **_BLOCKS),
    Case("odd sizes with zeros", _exact, dtypes=FP16, **_ODD, **_ZEROS),
    Case("tensors", _exact, dtypes=FP32, format="int8", blocks=(TENSOR, TENSOR), zeros=True, **_RAGGED),
    Case("short sums", rows=5, n=19, k=3, **_ONE, **_FP8),
    Case("long sums", _exact, rows=9, n=48, k=12_288, **_SUMS, **_ZEROS),
    Case("views", in_any_layout, fp32_out=True, **_ONE, **_RAGGED, **_BLOCKS),
    *(Case(name, **_TWO, **_RAGGED, **scaling) for name, scaling in SCALINGS.items()),
    *(
        Case(f"many {name}", *SCHEDULES, split_along_n, gpu_dtypes=(), **_MANY_ROWS, **each)
        for name, each in (("int8 rows", _ZEROS), ("fp8 groups", SCALINGS["fp8 groups"]))
    ),
    *(
        Case(
            f"{name} in {tiles}", in_any_batch, rounded_in_any_batch, split_along_n, as_in_triton,
            fp32_out=True, **_GPU, **sizes, **scaling,
        )
        for name, scaling in SCALINGS.items()
        for tiles, sizes in _MANY_PLANS.items()
    ),
]  # fmt: skip
_GATED_CASES = [
    Case("whole tiles", _as_its_parts, typical=True, rows=48, n=256, k=512, **_TWO, **_BLOCKS),
    Case("another kind", _as_its_parts, kind="gelu_tanh", **_ONE, **_RAGGED, **_INT8),
    *(
        Case(f"{name} in {tiles}", _as_its_parts, in_any_batch, **_GPU, **sizes, **scaling)
        for name, scaling in SCALINGS.items()
        for tiles, sizes in (_MANY_PLANS | {"whole blocks": {"rows": 2100, "n": 4352, "k": 384}}).items()
    ),
]
_LOADS: dict[str, dict[str, Any]] = {
    "few rows": {"rows": 200, "experts": 130, "n": 272, "k": 576},
    "many rows": {"rows": 5000, "experts": 9, "n": 1536, "k": 1088},
}
_FORMS: dict[str, dict[str, Any]] = {"rounded": {}, "in fp32": {"fp32_out": True}, "gated": {"gate": "silu"}}
_ALONE = as_each_expert_alone
_GROUPED_CASES = [
    Case("whole tiles", _ALONE, typical=True, rows=48, experts=5, n=256, k=256, **_TWO, **_BLOCKS),
    Case("a gate", _ALONE, rows=150, experts=3, n=70, k=100, gate="silu", **_ONE, **_ZEROS),
    Case("any load", in_any_groups, rows=1100, experts=6, n=48, k=272, **_SUMS, **_BLOCKS),
    *(
        Case(f"{name} with {load} {form}", _ALONE, **_GPU, **sizes, **scaling, **options)
        for name, scaling in SCALINGS.items()
        for load, sizes in _LOADS.items()
        for form, options in _FORMS.items()
    ),
]


def _suite(
    function: Any, make: Any, cases: list[Case], plain: Any, per_row: tuple[str, ...] = ("x",)
) -> Suite:
    label = f"scaled_{function.__name__}"
    return Suite(function, make, cases, per_row, plain=_in_torch(plain), label=label, differentiable=False)


SUITES = [
    _suite(linear, _make, _CASES, linear),
    _suite(gated_linear, _make_gated, _GATED_CASES, _gated_parts),
    _suite(grouped_linear, _make_grouped, _GROUPED_CASES, _grouped_parts, per_row=()),
]
