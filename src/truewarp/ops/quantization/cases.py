from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from truewarp.ops.activation import gated_activation
from truewarp.ops.activation.reference import FUNCTIONS, activation
from truewarp.ops.dispatch import use_reference
from truewarp.ops.lookup import embedding
from truewarp.ops.normalization import add_rms_norm, rms_norm
from truewarp.ops.normalization.reference import normalize
from truewarp.ops.quantization import dequantize, gated_activation_quantize, quantize, rms_norm_quantize
from truewarp.ops.quantization.layouts import LAYOUTS
from truewarp.ops.quantization.recipe import Options
from truewarp.ops.verification.invariance import SCHEDULES, in_any_layout
from truewarp.ops.verification.suite import (
    BF16,
    FP16,
    Arguments,
    Call,
    Case,
    Comparisons,
    Draw,
    Outputs,
    Suite,
)

# Each way for a row to find its scales on its own.
ROW_RECIPES: list[Arguments] = [
    *({"format": name, "block": (1, group)} for name in ("int8", "fp8") for group in (0, 32, 64, 128)),
    {"format": "int8", "zeros": True},
    {"format": "int8", "zeros": True, "block": (1, 64), "power_of_two": True},
    {"format": "int8", "scale": 0.02},
    {"format": "int8", "hadamard": True},
    {"format": "fp8", "scale": 0.003},
    {"format": "fp8", "block": (1, 128), "power_of_two": True, "hadamard": True},
    {"format": "nvfp4"},
    {"format": "nvfp4", "scale": 0.001},
    {"format": "nvfp4", "power_of_two": True, "hadamard": True},
    {"format": "mxfp4"},
]
_SQUARES: Arguments = {"format": "int8", "block": (128, 128), "power_of_two": True, "hadamard": True}
_MATRICES: Arguments = {"format": "int8", "block": (0, 0), "zeros": True}
RECIPES: list[Arguments] = [
    *ROW_RECIPES,
    *({"format": "fp8", "block": block} for block in ((128, 128), (0, 0))),
    {"format": "int8", "block": (128, 128), "zeros": True},
    _SQUARES,
    _MATRICES,
]
_OPTIONS = ("format", *Options.__annotations__)


def _rows(draw: Draw, stack: tuple[int, ...], rows: int, width: int) -> Tensor:
    """No two neighbouring rows have one scale."""
    return draw.normal(*stack, rows, width) * draw.normal(*stack, rows, 1, scale=0.5).exp()


def _make(draw: Draw, rows: int, width: int, stack: tuple[int, ...] = (), **options: Any) -> Arguments:
    return {"x": _rows(draw, stack, rows, width), **options}


def _make_norm(draw: Draw, rows: int, width: int, added: bool = False, **options: Any) -> Arguments:
    arguments = _make(draw, rows, width, **options) | {"weight": draw.normal(width)}
    return arguments | ({"residual": draw.normal(*arguments["x"].shape)} if added else {})


def _make_gated(draw: Draw, rows: int, width: int, **options: Any) -> Arguments:
    return _make(draw, rows, 2 * width, **options)


def _make_quantized(draw: Draw, out_dtype: torch.dtype | None = None, **parameters: Any) -> Arguments:
    with use_reference():
        return {"x": quantize(**_make(draw, **parameters)), "out_dtype": out_dtype}


def _make_table(draw: Draw, rows: int, vocabulary: int = 300, **parameters: Any) -> Arguments:
    table = _make_quantized(draw, rows=vocabulary, **parameters)["x"]
    return {"tokens": draw.integers(-2, vocabulary + 2, rows), "weight": table}


def with_awkward_rows(x: Tensor) -> Tensor:
    """Return `x` with its last nine rows zero, subnormal, huge, of one sign, not finite, or on ties."""
    x, limits = x.clone(), torch.finfo(x.dtype)
    zero, tiny, huge, outlier, positive, infinite, below, nan, ties = x.view(-1, x.shape[-1])[-9:]
    zero.zero_()
    tiny.mul_(limits.tiny / 16)
    huge.clamp_(-1, 1).mul_(limits.max)
    outlier[-1] = limits.max
    positive.abs_()
    infinite[0], below[-1], nan[len(nan) // 2] = torch.inf, -torch.inf, torch.nan
    ties.mul_(4).round_().div_(4).clamp_(-6, 6)
    return x


def _without_recipe(call: Call) -> Arguments:
    return {name: value for name, value in call.arguments.items() if name not in _OPTIONS}


def _fitting(recipes: list[Arguments], width: int) -> list[Arguments]:
    def unit(recipe: Arguments) -> int:
        return 32 if recipe.get("hadamard") else LAYOUTS[recipe["format"]].blocks[0][1] or 1

    return [recipe for recipe in recipes if width % unit(recipe) == 0]


def _one_nan(outputs: Outputs) -> Outputs:
    return tuple(each.where(~each.isnan(), torch.nan) for each in outputs)


def _as_the_reference(call: Call) -> Comparisons:
    """Codes, scales and their decoding are the reference's exactly, in every recipe. A CPU runs just that."""
    if call.draw.device.type == "cpu":
        return
    x = with_awkward_rows(call["x"])
    for recipe in _fitting(RECIPES, x.shape[-1]):
        varied = Call(call.suite, call.draw, {"x": x, **recipe})
        with use_reference():
            expected, quantized = varied(), quantize(x, **recipe)
            decoded = dequantize(quantized), dequantize(quantized, out_dtype=torch.float32)
        yield str(recipe), varied(), expected
        found = dequantize(quantized), dequantize(quantized, out_dtype=torch.float32)
        yield f"{recipe}, decoded", _one_nan(found), _one_nan(decoded)


def _as_its_parts(produce: Callable[..., Outputs]) -> Callable[[Call], Comparisons]:
    def compare(call: Call) -> Comparisons:
        arguments = _without_recipe(call) | {"x": with_awkward_rows(call["x"])}
        produced, *others = produce(**arguments)
        for recipe in _fitting(ROW_RECIPES, produced.shape[-1]):
            apart = Call(_QUANTIZE, call.draw, {"x": produced, **recipe})()
            yield f"{recipe}, apart", Call(call.suite, call.draw, arguments | recipe)(), (*apart, *others)

    return compare


def _norm(x: Tensor, residual: Tensor | None = None, **settings: Any) -> Outputs:
    return (rms_norm(x, **settings),) if residual is None else add_rms_norm(x, residual, **settings)


def _with_counts(call: Call) -> Comparisons:
    """Rows in use are as if alone, whatever the others hold. A count that is out of range is clamped."""
    matrices, rows, _ = call["x"].shape
    counts = [rows // 2, 0, rows + 5, 1, -3, rows][:matrices]
    x = call["x"].clone()
    for matrix, count in enumerate(counts):
        x[matrix, max(count, 0) :] = torch.nan
    for dtype in (torch.int32, torch.int64):
        together = call(x=x, counts=torch.tensor(counts, dtype=dtype, device=x.device))
        for matrix, count in enumerate(counts):
            alone = call.map(itemgetter((matrix, slice(max(count, 0)))), call.suite.per_row)()
            kept = [whole[matrix, : len(part)] for whole, part in zip(together, alone, strict=True)]
            yield f"{count} rows of matrix {matrix}", kept, alone


def _exact_norm(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    **_: Any,
) -> Outputs:
    total = x if residual is None else x + residual
    return (normalize(total, weight, eps, weight_offset), total)[: 1 if residual is None else 2]


def _exact_gated(x: Tensor, kind: str = "silu", limit: float | None = None, **_: Any) -> Tensor:
    return activation(x, kind, True, limit or (7.0 if kind == "clamped_swiglu" else torch.inf))


def _cases(exactly: Callable[[Call], Comparisons], **own: Any) -> list[Case]:
    fp8: Arguments = {"format": "fp8", "block": (1, 128), **own}
    int8: Arguments = {"format": "int8", "zeros": True, **own}
    large: Arguments = {"small": False, "dtypes": (), "gpu_dtypes": BF16 + FP16}
    return [
        Case("ragged groups", in_any_layout, exactly, typical=True, rows=37, width=576, **fp8),
        Case("odd width", in_any_layout, exactly, dtypes=BF16, rows=11, width=1001, **int8),
        Case("four bits", in_any_layout, exactly, dtypes=BF16, rows=37, width=96, format="nvfp4", **own),
        Case("one group", exactly, dtypes=BF16, rows=37, width=32, format="mxfp4", hadamard=True, **own),
        Case("few experts' rows", _with_counts, dtypes=BF16, stack=(6,), rows=7, width=256, **fp8),
        Case("wide experts' rows", _with_counts, dtypes=BF16, stack=(3,), rows=3, width=2080, **int8),
        Case("many rows", *SCHEDULES, small=False, dtypes=BF16, rows=1100, width=48, **int8),
        *(
            Case(f"{rows} rows of {width}", *checks, **large, rows=rows, width=width, **fp8)
            for rows, width, checks in (
                (4200, 512, (*SCHEDULES, exactly)),
                (2100, 1024, (exactly,)),
                (600, 4096, (*SCHEDULES, exactly)),
                (140, 16384, (exactly,)),
                (1100, 2080, (exactly,)),
                (200, 12288, (exactly,)),
                (10, 16384, (exactly,)),
                (10, 16416, (exactly,)),
            )
        ),
    ]


_QUANTIZE = Suite(
    quantize,
    _make,
    [
        *_cases(_as_the_reference),
        Case("squares", in_any_layout, _as_the_reference, stack=(2,), rows=150, width=160, **_SQUARES),
        Case("experts' squares", _with_counts, dtypes=BF16, stack=(3,), rows=300, width=160, **_SQUARES),
        Case("experts' own scales", _with_counts, dtypes=BF16, stack=(3,), rows=9, width=40, **_MATRICES),
    ],
    per_row=("x",),
    reference=lambda x, **_: x,
    differentiable=False,
)
_NORM_PARTS = _as_its_parts(_norm)
_GATED_PARTS = _as_its_parts(lambda **arguments: (gated_activation(**arguments),))
_SMALL: Arguments = {"dtypes": BF16, "rows": 11, "format": "int8"}
_DECODED = [
    Case(
        "groups", in_any_layout, typical=True, rows=37, width=576, format="int8", block=(1, 128), zeros=True
    ),
    Case("odd width", in_any_layout, rows=37, width=1001, format="fp8", out_dtype=torch.float32),
    Case("rotated", in_any_layout, dtypes=BF16, rows=37, width=96, format="nvfp4", hadamard=True),
    Case("many rows", *SCHEDULES, small=False, dtypes=BF16, rows=1100, width=64, format="mxfp4"),
]
_LOOKED_UP = [
    Case("squares", in_any_layout, typical=True, rows=37, width=200, format="fp8", block=(128, 128)),
    Case("one scale", dtypes=BF16, rows=37, width=40, format="int8", block=(0, 0), zeros=True),
    Case("many rows", *SCHEDULES, small=False, dtypes=BF16, rows=1100, width=48, format="nvfp4"),
]
SUITES = [
    _QUANTIZE,
    Suite(
        rms_norm_quantize,
        _make_norm,
        [
            *_cases(_NORM_PARTS, added=True),
            Case("no residual", _NORM_PARTS, width=2080, weight_offset=1.0, eps=0.01, **_SMALL),
            *(Case(f"{width} columns", _NORM_PARTS, width=width, **_SMALL) for width in (16, 160, 288)),
        ],
        per_row=("x", "residual"),
        reference=_exact_norm,
        differentiable=False,
    ),
    Suite(
        gated_activation_quantize,
        _make_gated,
        [
            *_cases(_GATED_PARTS),
            *(Case(kind, _GATED_PARTS, width=160, kind=kind, limit=2.0, **_SMALL) for kind in FUNCTIONS),
        ],
        per_row=("x",),
        reference=_exact_gated,
        differentiable=False,
    ),
    Suite(dequantize, _make_quantized, _DECODED, per_row=("x",), differentiable=False),
    Suite(
        embedding,
        _make_table,
        _LOOKED_UP,
        per_row=("tokens",),
        label="scaled_embedding",
        differentiable=False,
    ),
]
