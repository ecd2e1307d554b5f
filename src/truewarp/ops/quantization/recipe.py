"""The options that `quantize` shares with its fused forms, and the result that they ask for."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from truewarp.ops.checks import INDICES, check_number, check_tensor, check_writable, refuse_gradients
from truewarp.ops.quantization.layouts import (
    LAYOUTS,
    WHOLE_MATRIX,
    Block,
    check_block,
    check_width,
    scales_shape,
)
from truewarp.ops.quantization.quantized import Quantized, tensors_of
from truewarp.ops.quantization.reference import LARGEST_SCALE, SMALLEST_SCALE

INPUTS = (
    "str format, int block_rows, int block_columns, Tensor? scale, Tensor? zero, bool with_zeros, "
    "bool power_of_two, bool hadamard, Tensor? counts"
)
OUTPUTS = "Tensor values, Tensor? scales, Tensor? zeros, Tensor? global_scales"


class Options(TypedDict, total=False):
    block: Block | None
    scale: float | Tensor | None
    zeros: bool | Tensor
    power_of_two: bool
    hadamard: bool
    counts: Tensor | None


class Recipe(NamedTuple):
    """Checked options, in the order of `INPUTS`. `scale` and `zero` are static, and [..., 1, 1]."""

    format: str
    block_rows: int
    block_columns: int
    scale: Tensor | None
    zero: Tensor | None
    with_zeros: bool
    power_of_two: bool
    hadamard: bool
    counts: Tensor | None

    @property
    def couples_rows(self) -> bool:
        return self.block_rows != 1 and self.scale is None


def _for_each_matrix(name: str, value: Any, dtype: torch.dtype, x: Tensor) -> Tensor:
    stack = x.shape[:-2] if isinstance(value, Tensor) and value.dim() else ()
    check_tensor(name, value, stack, (dtype,), x.device)
    refuse_gradients(**{name: value})
    shape = scales_shape(x.shape, WHOLE_MATRIX)
    return (value[..., None, None] if stack else value).expand(shape)


def _check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")


def check_recipe(
    x: Tensor,
    width: int,
    format: str,
    block: Block | None = None,
    scale: float | Tensor | None = None,
    zeros: bool | Tensor = False,
    power_of_two: bool = False,
    hadamard: bool = False,
    counts: Tensor | None = None,
) -> Recipe:
    """Check the options for quantising rows of `width` that are made from those of `x`."""
    if not isinstance(format, str) or format not in LAYOUTS:
        raise ValueError(f"format must be one of {', '.join(LAYOUTS)}, not {format!r}")
    _check_flag("power_of_two", power_of_two)
    _check_flag("hadamard", hadamard)
    check_width("x" if width == x.shape[-1] else "x's gate", width, format, hadamard)
    static_blocks = scale is not None and format in ("int8", "fp8")
    default = WHOLE_MATRIX if static_blocks else LAYOUTS[format].blocks[0]
    block = default if block is None else check_block(format, block)
    if static_blocks and block != WHOLE_MATRIX:
        raise ValueError(f"block must be {WHOLE_MATRIX} when a scale is given, not {block}")
    if zeros is not False and format != "int8":
        raise ValueError(f"zeros are only for int8, not for {format}")
    if counts is not None:
        if x.dim() < 2:
            raise ValueError("counts needs an x of [..., rows, columns]")
        check_tensor("counts", counts, x.shape[:-2], INDICES, x.device)

    if scale is None:
        if isinstance(zeros, Tensor):
            raise ValueError("zeros can only be a tensor when a scale is given too")
        _check_flag("zeros", zeros)
        return Recipe(format, *block, None, None, zeros is True, power_of_two, hadamard, counts)
    if format == "mxfp4":
        raise ValueError("scale cannot be given in mxfp4, where each group has only its own")
    if power_of_two:
        raise ValueError("power_of_two is for scales that are found, not for one that is given")
    if not isinstance(scale, Tensor):
        number = check_number("scale", scale, SMALLEST_SCALE, LARGEST_SCALE)
        scale = torch.full((), number, dtype=torch.float32, device=x.device)
    scale = _for_each_matrix("scale", scale, torch.float32, x)
    zero = None if zeros is False else _for_each_matrix("zeros", zeros, torch.int8, x)
    return Recipe(format, *block, scale, zero, zero is not None, False, hadamard, counts)


def _given_parts(recipe: Recipe, shape: Sequence[int]) -> dict[str, Tensor]:
    if recipe.scale is None:
        return {}
    if recipe.format == "nvfp4":
        return {"global_scales": recipe.scale.expand(*shape[:-1], 1)}
    return {"scales": recipe.scale} | ({} if recipe.zero is None else {"zeros": recipe.zero})


def _allocate(recipe: Recipe, shape: Sequence[int], x: Tensor, given: dict[str, Tensor]) -> Quantized:
    layout, block = LAYOUTS[recipe.format], (recipe.block_rows, recipe.block_columns)
    blocks = scales_shape(shape, block)
    needed = {
        "values": ((*shape[:-1], shape[-1] // layout.codes_per_byte), layout.codes),
        "scales": (blocks, layout.scales),
    }
    if recipe.with_zeros:
        needed["zeros"] = (blocks, torch.int8)
    if recipe.format == "nvfp4":
        needed["global_scales"] = ((*shape[:-1], 1), torch.float32)
    parts: dict[str, Any] = {
        name: given[name] if name in given else torch.empty(size=size, dtype=dtype, device=x.device)
        for name, (size, dtype) in needed.items()
    }
    return Quantized(recipe.format, x.dtype, block=block, hadamard=recipe.hadamard, **parts)


def _check_out(out: Any, recipe: Recipe, shape: Sequence[int], x: Tensor) -> None:
    if not isinstance(out, Quantized):
        raise TypeError(f"out must be a Quantized, not {type(out).__name__}")
    for name, found, wanted in (
        ("format", out.format, recipe.format),
        ("shape", list(out.shape), list(shape)),
        ("dtype", out.dtype, x.dtype),
        ("device", out.device, x.device),
        ("block", out.block, (recipe.block_rows, recipe.block_columns)),
        ("zeros", out.zeros is not None, recipe.with_zeros),
        ("hadamard", out.hadamard, recipe.hadamard),
    ):
        if found != wanted:
            raise ValueError(f"out must have {name} {wanted}, not {found}")
    for part in tensors_of(out).values():
        check_writable("out", part)


def result_for(recipe: Recipe, x: Tensor, width: int, out: Any) -> tuple[Quantized, list[Tensor | None]]:
    """Return the result, and those of its parts that the kernel has to fill, in the order of `OUTPUTS`."""
    shape = (*x.shape[:-1], width)
    given = _given_parts(recipe, shape)
    if out is None:
        out = _allocate(recipe, shape, x, given)
    else:
        _check_out(out, recipe, shape, x)
        for name, part in given.items():
            getattr(out, name).copy_(part)
    names = ("values", "scales", "zeros", "global_scales")
    return out, [None if name in given else getattr(out, name) for name in names]
