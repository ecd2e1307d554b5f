"""`quantize` and `dequantize`."""

import torch
from torch import Tensor

from truewarp.ops.checks import FLOATS, check_tensor, refuse_gradients, result
from truewarp.ops.dispatch import Operator
from truewarp.ops.quantization import reference
from truewarp.ops.quantization.formats import FORMATS, find_format
from truewarp.ops.quantization.layouts import LAYOUTS, Block, scales_shape
from truewarp.ops.quantization.quantized import Quantized
from truewarp.ops.quantization.recipe import INPUTS, OUTPUTS, Recipe, check_recipe, result_for

QUANTIZE = Operator(
    "quantize",
    inputs=f"Tensor x, {INPUTS}",
    outputs=OUTPUTS,
    reference=reference.quantize,
    module="quantized",
    cpu="reference",
    differentiable=False,
)


def quantize(
    x: Tensor,
    format: str,
    *,
    block: Block | None = None,
    scale: float | Tensor | None = None,
    zeros: bool | Tensor = False,
    power_of_two: bool = False,
    hadamard: bool = False,
    counts: Tensor | None = None,
    out: Quantized | None = None,
) -> Quantized:
    """Return `x`, [..., rows, columns], in `format`, with each element rounded to the nearest code.

    `block` is the rows and columns that share a scale. In int8 and fp8 it is (1, 0), a whole row, unless it
    is (1, 32), (1, 64), (1, 128), (128, 128) or (0, 0), a whole matrix. The last two make a row depend on
    its neighbours, so for activations they are outside the same-bits promise.

    A `scale` that is given is inside it. It is a number, or an fp32 tensor of [] or [...], and serves a
    whole matrix. In nvfp4 it is the global scale, which is otherwise found for each row.

    `zeros=True` gives int8 zero points. With a `scale`, they are given too, as int8. `power_of_two` rounds
    fp32 scales up. `hadamard` first rotates each run of 32 columns, which spreads outliers. `counts`, [...],
    says how many rows of each matrix are in use, and leaves the results for the others unspecified.

    A block that holds an infinity or a NaN gets a scale of NaN. Formats other than int8, fp8, nvfp4 and
    mxfp4 are for weights, and have no option but `block`.
    """
    check_tensor("x", x, ("...", "columns"), FLOATS)
    refuse_gradients(x=x)
    if find_format(format).name not in LAYOUTS:
        tensors = {"scale": scale, "counts": counts, "out": out}
        flags = {"zeros": zeros, "power_of_two": power_of_two, "hadamard": hadamard}
        used = [name for name, value in tensors.items() if value is not None]
        return _quantize_weight(x, format, block, used + [name for name in flags if flags[name] is not False])
    recipe = check_recipe(x, x.shape[-1], format, block, scale, zeros, power_of_two, hadamard, counts)
    if recipe.block_rows == 0 and recipe.scale is None:
        recipe = _with_scales_of_matrices(recipe, x)
    quantized, outputs = result_for(recipe, x, x.shape[-1], out)
    QUANTIZE((x, *recipe), outputs, callers_out=out is not None)
    return quantized


def _quantize_weight(x: Tensor, format: str, block: Block | None, options: list[str]) -> Quantized:
    if (produce := FORMATS[format].quantize) is None:
        made = [name for name, known in FORMATS.items() if name in LAYOUTS or known.quantize]
        raise ValueError(f"format must be one of {', '.join(made)}: {format} can only be read")
    if options:
        raise ValueError(f"{options[0]} is only for {', '.join(LAYOUTS)}, not for {format}")
    check_tensor("x", x, ("...", "rows", "columns"), FLOATS)
    return produce(x, format, block)


def _with_scales_of_matrices(recipe: Recipe, x: Tensor) -> Recipe:
    """A matrix has the scale and zero point of a row that holds only its least and greatest element."""
    shape = scales_shape(x.shape, (0, 0))
    if x.numel():
        prepared = reference.prepare(x, recipe.hadamard, recipe.counts)
        ends = torch.aminmax(prepared.flatten(-2), dim=-1) if x.dim() > 2 else torch.aminmax(prepared)
        rows = torch.stack(list(ends), -1).view(*shape[:-1], 2)
    else:
        rows = x.new_zeros(shape)
    found = quantize(rows, recipe.format, zeros=recipe.with_zeros, power_of_two=recipe.power_of_two)
    return Recipe(recipe.format, 0, 0, found.scales, found.zeros, *recipe[5:])


def dequantize(x: Quantized, *, out_dtype: torch.dtype | None = None, out: Tensor | None = None) -> Tensor:
    """Return the tensor that `x` stands for, in its own dtype or in `out_dtype`. A rotation is undone."""
    if not isinstance(x, Quantized):
        raise TypeError(f"x must be a Quantized, not {type(x).__name__}")
    if out_dtype is None:
        out_dtype = torch.float32 if getattr(out, "dtype", None) == torch.float32 else x.dtype
    elif out_dtype not in (x.dtype, torch.float32):
        raise TypeError(f"out_dtype must be {x.dtype} or torch.float32, not {out_dtype}")
    decoded = result(out, x.shape, out_dtype, x.device)
    return FORMATS[x.format].dequantize(x, decoded, out is not None)
