import dataclasses
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from truewarp.ops import sparse_gemm
from truewarp.ops.gemm import linear
from truewarp.ops.gemm.cases import rounded_in_any_batch
from truewarp.ops.quantization import Quantized
from truewarp.ops.quantization.layouts import Block
from truewarp.ops.scaled_gemm import cases as dense
from truewarp.ops.sparse_gemm import packing, reference
from truewarp.ops.verification.invariance import SCHEDULES, in_any_batch, in_any_layout
from truewarp.ops.verification.suite import BF16, FP16, FP32, Arguments, Case, Draw, Suite


def draw_weight(draw: Draw, n: int, k: int) -> Quantized:
    """Return a weight in which all six choices of two columns occur."""
    kept = dense.draw_operand(draw, "fp8", dense.ROW, n, k // 2, size=k**-0.5)
    choices = torch.combinations(torch.arange(4, device=draw.device))
    values = packing.pack(kept.values, choices[draw.integers(0, len(choices), n, k // 4)])
    return dataclasses.replace(kept, format=packing.FORMAT, values=values)


def _make(
    draw: Draw,
    rows: int,
    n: int,
    k: int,
    block: Block = dense.ROW,
    bias: bool = False,
    fp32_out: bool = False,
) -> Arguments:
    return {
        "x": dense.draw_operand(draw, "fp8", block, rows, k),
        "weight": draw_weight(draw, n, k),
        "bias": draw.normal(n) if bias else None,
        "out_dtype": torch.float32 if fp32_out else None,
    }


def _plain(**arguments: Any) -> Tensor:
    """Torch's dense FP8 product, on the weight with its zeros."""
    with mock.patch.object(
        sparse_gemm._LINEAR, "reference", partial(reference.linear, sum_rows=dense._torch_sums)
    ):
        return linear(**arguments)


_SUMS: dict[str, Any] = {"small": False, "fp32_out": True, "dtypes": BF16}
# At one number of rows or another, these reach every tile. None divides a size, and K ends in half a step.
_MANY_PLANS: dict[str, dict[str, Any]] = {
    "narrow tiles": {"rows": 2100, "n": 1044, "k": 3200},
    "wide tiles": {"rows": 2100, "n": 6164, "k": 1152, "bias": True},
}
_CASES = [
    Case("whole tiles", typical=True, rows=48, n=256, k=512),
    Case("odd sizes with a bias", dtypes=FP16, rows=37, n=203, k=384, bias=True),
    Case("one scale for x", dtypes=BF16 + FP32, rows=1, n=20, k=128, block=dense.TENSOR),
    Case("views", in_any_layout, dtypes=BF16, rows=37, n=208, k=384, bias=True, fp32_out=True),
    Case("long sums", rows=9, n=48, k=12_288, **_SUMS),
    Case("many rows", *SCHEDULES, dense.split_along_n, rows=300, n=56, k=384, **_SUMS),
    *(
        Case(
            name, in_any_batch, rounded_in_any_batch, dense.split_along_n,
            small=False, fp32_out=True, dtypes=(), gpu_dtypes=BF16 + FP16, **sizes,
        )
        for name, sizes in _MANY_PLANS.items()
    ),
]  # fmt: skip

SUITES = [Suite(linear, _make, _CASES, ("x",), plain=_plain, label="sparse_linear", differentiable=False)]
