"""Every step is a maximum or one rounded fp32 operation, so any device gives the kernels' codes exactly."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from truewarp.ops.activation.reference import activation
from truewarp.ops.normalization.reference import normalize
from truewarp.ops.precision import widen
from truewarp.ops.quantization.layouts import HADAMARD_SIZE, Block, scales_shape

# The values, scales, zeros and global scales. What the caller gave is None.
Parts = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]

LARGEST_CODE = {"int8": 127.0, "fp8": 448.0, "nvfp4": 6.0, "mxfp4": 6.0}
# Every scale that is found lies within these, so both it and its reciprocal are normal numbers.
SMALLEST_SCALE, LARGEST_SCALE = 2.0**-126, 448 * 2.0**117
_SMALLEST_E4M3 = 2.0**-9
_MANTISSA_BITS = 23


def rotate(x: Tensor) -> Tensor:
    """Apply the orthonormal Hadamard transform, which is its own inverse, to each run of 32 columns."""
    wide = widen(x)
    for distance in (1, 2, 4, 8, 16):
        left, right = wide.unflatten(-1, (x.shape[-1] // (2 * distance), 2, distance)).unbind(-2)
        wide = torch.stack([left + right, left - right], -2).flatten(-3)
    return (wide * HADAMARD_SIZE**-0.5).to(x.dtype)


def prepare(x: Tensor, hadamard: bool, counts: Tensor | None) -> Tensor:
    """Return what is quantised in the place of `x`."""
    if counts is not None:
        x = x.where(torch.arange(x.shape[-2], device=x.device)[:, None] < counts[..., None, None], 0)
    return rotate(x) if hadamard else x


def _tile(x: Tensor, block: Block) -> Tensor:
    """Return [..., blocks down, rows of a block, blocks across, columns of a block], padded with zeros."""
    *stack, rows, columns = x.shape
    down, across = scales_shape((rows, columns), block)
    height, width = block[0] or max(rows, 1), block[1] or columns
    if (down * height, across * width) != (rows, columns):
        x = functional.pad(x, (0, across * width - columns, 0, down * height - rows))
    return x.reshape(*stack, down, height, across, width)


def _untile(tiles: Tensor, like: Tensor) -> Tensor:
    return tiles.flatten(-4, -3).flatten(-2)[..., : like.shape[-2], : like.shape[-1]]


def _for_tiles(scales: Tensor) -> Tensor:
    return scales[..., None, :, None]


def _scale_for(extent: Tensor, steps: float, power_of_two: bool, smallest: float = SMALLEST_SCALE) -> Tensor:
    scale = (extent * (1 / steps)).clamp(min=smallest)
    if power_of_two:
        mantissa = (1 << _MANTISSA_BITS) - 1
        scale = ((scale.view(torch.int32) + mantissa) & ~mantissa).view(torch.float32)
    return scale.where(extent.isfinite(), torch.nan)


def _to_e4m3(x: Tensor) -> Tensor:
    return x.clamp(-448, 448).where(~x.isnan(), torch.nan).to(torch.float8_e4m3fn)


def _to_e2m1(tiles: Tensor, multipliers: Tensor) -> Tensor:
    """Return two codes to a byte, the first in the low half. A multiplier of NaN gives code 0."""
    # The kernel multiplies in eighths, which rounds only multipliers below 2^-123.
    x = (tiles * _for_tiles(multipliers / 8) * 8).nan_to_num(0.0).flatten(-4, -3).flatten(-2)
    size = x.abs()
    # The magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6 are evenly spaced up to 2, up to 4, and from there on.
    codes = (2 * size).round().minimum(size.round() + 2).minimum((size / 2).round() + 4).clamp(max=7).byte()
    codes |= x.signbit().byte() << 3
    return codes[..., 0::2] | codes[..., 1::2] << 4


def _from_e2m1(packed: Tensor) -> Tensor:
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    rank = (codes & 7).float()
    size = (rank / 2).maximum(rank - 2).maximum(2 * rank - 8)
    return size.where(codes < 8, -size)


def _eight_bits(
    x: Tensor, format: str, block: Block, scale: Tensor | None, zero: Tensor | None, zeros: bool, power: bool
) -> Parts:
    tiles, found_scale, found_zero = _tile(x, block), None, None
    if scale is None and zeros:
        above, below = (side.amax((-3, -1)).clamp(min=0) for side in (tiles, -tiles))
        # Halves, whose sum cannot overflow.
        scale = found_scale = _scale_for(above * 0.5 + below * 0.5, 127.5, power)
        zero = found_zero = ((below * scale.reciprocal()).round().nan_to_num(0.0) - 128).to(torch.int8)
    elif scale is None:
        scale = found_scale = _scale_for(tiles.abs().amax((-3, -1)), LARGEST_CODE[format], power)
    scaled = tiles * _for_tiles(scale.reciprocal())
    if format == "fp8":
        return _to_e4m3(_untile(scaled, x)), found_scale, None, None
    scaled = _untile(scaled if zero is None else scaled + _for_tiles(zero), x)
    return scaled.nan_to_num(0.0).round().clamp(-128, 127).to(torch.int8), found_scale, found_zero, None


def _nvfp4(x: Tensor, block: Block, scale: Tensor | None, power: bool) -> Parts:
    tiles, found = _tile(x, block), None
    peaks = tiles.abs().amax((-3, -1))
    if scale is None:
        scale = found = _scale_for(peaks.amax(-1, True), 6.0 * 448.0, power, SMALLEST_SCALE / _SMALLEST_E4M3)
    scales = _to_e4m3((peaks * (6.0 * scale).reciprocal()).where(peaks.isfinite(), torch.nan))
    steps = scales.float() * scale
    multipliers = steps.reciprocal().where((steps >= SMALLEST_SCALE) & (steps <= LARGEST_SCALE), torch.nan)
    return _to_e2m1(tiles, multipliers), scales, None, found


def _mxfp4(x: Tensor, block: Block) -> Parts:
    tiles = _tile(x, block)
    peaks = tiles.abs().amax((-3, -1))
    # The peak's exponent, less that of the largest code.
    exponents = ((peaks.view(torch.int32) >> _MANTISSA_BITS & 255) - 2).clamp(min=0)
    multipliers = ((254 - exponents) << _MANTISSA_BITS).view(torch.float32).where(peaks.isfinite(), torch.nan)
    return _to_e2m1(tiles, multipliers), exponents.where(peaks.isfinite(), 255).byte(), None, None


def quantize(
    x: Tensor,
    format: str,
    block_rows: int,
    block_columns: int,
    scale: Tensor | None,
    zero: Tensor | None,
    with_zeros: bool,
    power_of_two: bool,
    hadamard: bool,
    counts: Tensor | None,
) -> Parts:
    """`scale` and `zero`, if given, are [..., 1, 1]."""
    block = (block_rows, block_columns)
    matrices = torch.atleast_2d(prepare(x, hadamard, counts)).float()
    scale, zero = (None if given is None else torch.atleast_2d(given) for given in (scale, zero))
    if format == "nvfp4":
        parts: Any = _nvfp4(matrices, block, scale, power_of_two)
    elif format == "mxfp4":
        parts = _mxfp4(matrices, block)
    else:
        parts = _eight_bits(matrices, format, block, scale, zero, with_zeros, power_of_two)
    if x.dim() == 1:
        parts = tuple(None if part is None else part[0] for part in parts)
    return parts


def rms_norm_quantize(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, weight_offset: float, *recipe: Any
) -> tuple[Tensor | None, ...]:
    total = x if residual is None else x + residual
    parts = quantize(normalize(total, weight, eps, weight_offset), *recipe)
    return *parts, None if residual is None else total


def gated_activation_quantize(x: Tensor, kind: str, limit: float, *recipe: Any) -> Parts:
    return quantize(activation(x, kind, True, limit), *recipe)


def dequantize(
    values: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    global_scales: Tensor | None,
    format: str,
    block_rows: int,
    block_columns: int,
    hadamard: bool,
    tokens: Tensor | None,
) -> Tensor:
    """The result is fp32. With `tokens` it is those rows of a matrix, and zeros for a row that it lacks."""
    if tokens is not None:
        if not len(values):
            return torch.zeros((), device=values.device)
        rows = tokens.flatten().clamp(0, len(values) - 1)
        blocks = rows // (block_rows or len(values))
        zeros = None if zeros is None else zeros[blocks]
        global_scales = None if global_scales is None else global_scales[rows]
        parts = (values[rows], scales[blocks], zeros, global_scales)
        found = dequantize(*parts, format, 1, block_columns, hadamard, None)
        return found.where((rows == tokens.flatten())[:, None], 0).view(*tokens.shape, found.shape[-1])

    codes = torch.atleast_2d(_from_e2m1(values) if format.endswith("fp4") else values.float())
    if format == "mxfp4":
        # The smallest, 2^-127, is subnormal in fp32.
        bits = (scales.int() << _MANTISSA_BITS).clamp(min=1 << _MANTISSA_BITS - 1)
        scales = bits.view(torch.float32).where(scales < 255, torch.nan)
    steps = scales.float() if global_scales is None else scales.float() * global_scales
    tiles = _tile(codes, (block_rows, block_columns))
    if zeros is not None:
        tiles = tiles - _for_tiles(torch.atleast_2d(zeros))
    decoded = _untile(tiles * _for_tiles(torch.atleast_2d(steps)), codes)
    decoded = rotate(decoded) if hadamard else decoded
    return decoded if values.dim() > 1 else decoded[0]
