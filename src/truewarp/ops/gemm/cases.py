from typing import Any

import torch
from torch import Tensor

from truewarp.ops.activation import gated_activation
from truewarp.ops.gemm import gated_linear, linear
from truewarp.ops.verification.invariance import SCHEDULES, in_any_batch, in_any_layout
from truewarp.ops.verification.suite import BF16, FP16, FP32, Arguments, Call, Case, Comparisons, Draw, Suite
from truewarp.ops.verification.views import misaligned


def _make(draw: Draw, rows: int, n: int, k: int, bias: bool = False, fp32_out: bool = False) -> Arguments:
    return {
        "x": draw.normal(rows, k),
        "weight": draw.normal(n, k, scale=max(k, 1) ** -0.5),
        "bias": draw.normal(n) if bias else None,
        "out_dtype": torch.float32 if fp32_out else None,
    }


def _make_gated(draw: Draw, rows: int, n: int, k: int, bias: bool = False, kind: str = "silu") -> Arguments:
    operands = _make(draw, rows, n, k, bias)
    del operands["out_dtype"]
    return operands | {"kind": kind}


def _plain(x: Tensor, weight: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None) -> Tensor:
    if not x.is_cuda or out_dtype in (None, x.dtype):
        return linear(x, weight, bias, out_dtype=out_dtype)
    # The reference would widen the inputs and leave the tensor cores, which sum less exactly.
    product = torch.mm(x, weight.T, out_dtype=torch.float32)
    return product if bias is None else product + bias


def _split_along_n(call: Call) -> Comparisons:
    (whole,), n = call(), len(call["weight"])
    # Cuts at multiples of 16 keep the alignment for which a GPU kernel was already compiled.
    cut = n // 3 // 16 * 16 if call.draw.device.type == "cuda" else n // 3
    for columns in (slice(0, cut), slice(cut, n)):
        part = call.map(lambda tensor, columns=columns: tensor[columns], ("weight", "bias"))  # type: ignore[misc]
        yield f"columns {columns.start} to {columns.stop}", part(), (whole[:, columns],)


def rounded_once(call: Call) -> Comparisons:
    yield "rounding the fp32 output", call(out_dtype=None), (call()[0].to(call.draw.dtype),)


def rounded_in_any_batch(call: Call) -> Comparisons:
    """Hopper stores 16-bit results by another route than fp32 ones."""
    yield from rounded_once(call)
    yield from in_any_batch(call.replace(out_dtype=None))


def as_in_triton(call: Call) -> Comparisons:
    """Hopper's copy engine cannot read a misaligned `x`, so that call goes to the Triton kernel."""
    yield "a misaligned x", call.map(misaligned, ("x",))(), call()


def _in_three_dimensions(call: Call) -> Comparisons:
    (whole,), x = call(), call["x"].unflatten(0, (4, -1))
    yield "evenly spaced rows", call(x=x), (whole.unflatten(0, (4, -1)),)
    yield "unevenly spaced rows", call(x=x[:, 1:]), (whole.unflatten(0, (4, -1))[:, 1:],)


def _as_its_parts(call: Call) -> Comparisons:
    product = linear(call["x"], call["weight"], call["bias"])
    yield "linear and gated_activation", call(), (gated_activation(product, kind=call["kind"]),)


# A 16-bit output would hide nearly every change in the order of a sum.
_SUMS: dict[str, Any] = {"small": False, "fp32_out": True}
_GPU: dict[str, Any] = {"dtypes": (), "gpu_dtypes": BF16, **_SUMS}
_CASES = [
    Case("whole tiles", _in_three_dimensions, typical=True, gpu_dtypes=BF16 + FP16, rows=48, n=256, k=512),
    Case("odd sizes with a bias", typical=True, rows=37, n=203, k=331, bias=True),
    Case("one row", gpu_dtypes=FP16, rows=1, n=1003, k=331, bias=True),
    Case("views", in_any_layout, rounded_once, gpu_dtypes=BF16, rows=37, n=208, k=320, fp32_out=True),
    Case("short sums", gpu_dtypes=FP16, rows=37, n=203, k=3, bias=True),
    Case("several tiles", gpu_dtypes=FP16, rows=301, n=272, k=208, bias=True),
    Case("narrow", *SCHEDULES, _split_along_n, gpu_dtypes=BF16, rows=4099, n=48, k=1040, **_SUMS),
    Case("wide", *SCHEDULES, _split_along_n, gpu_dtypes=(), rows=1100, n=531, k=523, bias=True, **_SUMS),
    Case("long sums", *SCHEDULES, gpu_dtypes=(), rows=70, n=80, k=12_288, **_SUMS),
    Case("fp32 rows", *SCHEDULES, dtypes=(), gpu_dtypes=FP32, rows=1100, n=528, k=272, **_SUMS),
    Case("a projection", *SCHEDULES, _split_along_n, rounded_once, rows=4099, n=4112, k=4112, **_GPU),
    Case("a vocabulary", *SCHEDULES, _split_along_n, rows=1100, n=50_272, k=1040, **_GPU),
]

# Hopper's own kernel takes a K that is a multiple of 64, and Triton the others. Here no tile divides a size.
_HOPPER: dict[str, Any] = {"dtypes": (), "gpu_dtypes": BF16 + FP16}
_SMALL_PLANS: dict[str, dict[str, Any]] = {
    "one block": {"rows": 3, "n": 12, "k": 64, "bias": True},
    "several waves": {"rows": 2200, "n": 2064, "k": 192, "bias": True},
    "blocks that share weights": {"rows": 250, "n": 4112, "k": 2112},
    "blocks that share x": {"rows": 2000, "n": 1008, "k": 2624},
}
# At one number of rows or another, these reach every kernel.
_MANY_PLANS: dict[str, dict[str, Any]] = {
    "narrow tiles": {"rows": 4099, "n": 1040, "k": 3136},
    "middling tiles": {"rows": 4099, "n": 4112, "k": 2112, "bias": True},
    "wide tiles": {"rows": 1100, "n": 6160, "k": 1088},
    "many tiles to a block": {"rows": 300, "n": 50_272, "k": 1088, "bias": True},
}
_CASES += [Case(name, **_HOPPER, **sizes) for name, sizes in _SMALL_PLANS.items()]
_CASES += [
    Case(name, in_any_batch, rounded_in_any_batch, as_in_triton, **_HOPPER, **_SUMS, **sizes)
    for name, sizes in _MANY_PLANS.items()
]

_GATED_CASES = [
    Case("whole tiles", _as_its_parts, typical=True, gpu_dtypes=BF16, rows=48, n=256, k=512),
    Case("odd sizes with a bias", _as_its_parts, gpu_dtypes=FP16, rows=37, n=406, k=331, bias=True),
    Case("another kind", _as_its_parts, gpu_dtypes=BF16, rows=48, n=256, k=512, kind="gelu_tanh"),
    Case("many rows", *SCHEDULES, small=False, gpu_dtypes=(), rows=600, n=96, k=128),
    *(Case(name, _as_its_parts, **_HOPPER, **sizes) for name, sizes in _SMALL_PLANS.items()),
    *(
        Case(name, _as_its_parts, in_any_batch, small=False, **_HOPPER, **sizes)
        for name, sizes in _MANY_PLANS.items()
    ),
]
SUITES = [
    Suite(linear, _make, _CASES, per_row=("x",), plain=_plain),
    Suite(gated_linear, _make_gated, _GATED_CASES, per_row=("x",)),
]
