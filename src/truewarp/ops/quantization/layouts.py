"""How int8, FP8, NVFP4 and MXFP4 are stored: a code for each element, and a scale for each block."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from truewarp.ops.checks import check_tensor
from truewarp.ops.quantization.quantized import Quantized

Block = tuple[int, int]

WHOLE_MATRIX = (0, 0)
HADAMARD_SIZE = 32


class Layout(NamedTuple):
    codes: torch.dtype
    codes_per_byte: int
    scales: torch.dtype
    # The first is the default.
    blocks: tuple[Block, ...]


_EIGHT_BIT_BLOCKS = ((1, 0), (1, 32), (1, 64), (1, 128), (128, 128), WHOLE_MATRIX)
LAYOUTS = {
    "int8": Layout(torch.int8, 1, torch.float32, _EIGHT_BIT_BLOCKS),
    "fp8": Layout(torch.float8_e4m3fn, 1, torch.float32, _EIGHT_BIT_BLOCKS),
    "nvfp4": Layout(torch.uint8, 2, torch.float8_e4m3fn, ((1, 16),)),
    # Checkpoints hold e8m0 as bytes too: torch has the dtype, but few operations on it.
    "mxfp4": Layout(torch.uint8, 2, torch.uint8, ((1, 32),)),
}


def scales_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    """Return the count of blocks along each dimension. The last block of a row or column may be cut short."""
    sizes = (*[1] * len(shape), *block)[-len(shape) :]
    return tuple(
        [(length + size - 1) // size if size else 1 for length, size in zip(shape, sizes, strict=True)]
    )


def check_block(format: str, block: Any) -> Block:
    blocks = LAYOUTS[format].blocks
    if (
        not isinstance(block, tuple)
        or block not in blocks
        or not all(isinstance(size, int) for size in block)
    ):
        raise ValueError(f"block must be {' or '.join(map(str, blocks))} in {format}, not {block!r}")
    return block


def check_width(name: str, width: int, format: str, hadamard: bool) -> None:
    layout = LAYOUTS[format]
    unit = HADAMARD_SIZE if hadamard else layout.blocks[0][1] or 1
    if width % unit or not width:
        cause = "with hadamard=True" if hadamard else f"in {format}"
        wanted = f"a positive multiple of {unit} columns {cause}" if unit > 1 else "at least one column"
        raise ValueError(f"{name} must have {wanted}, not {width}")


def check(quantized: Quantized) -> None:
    format, shape, device = quantized.format, quantized.shape, quantized.device
    layout = LAYOUTS[format]
    check_tensor("values", quantized.values, ("...",), (layout.codes,))
    check_width("values", shape[-1], format, quantized.hadamard)
    blocks = scales_shape(shape, check_block(format, quantized.block))
    check_tensor("scales", quantized.scales, blocks, (layout.scales,), device)
    if quantized.zeros is not None and format == "int8":
        check_tensor("zeros", quantized.zeros, blocks, (torch.int8,), device)
    elif quantized.zeros is not None:
        raise ValueError(f"zeros must be None in {format}")
    if format == "nvfp4":
        check_tensor("global_scales", quantized.global_scales, (*shape[:-1], 1), (torch.float32,), device)
    elif quantized.global_scales is not None:
        raise ValueError(f"global_scales must be None in {format}")
    if quantized.order is not None:
        raise ValueError(f"order must be None in {format}")
