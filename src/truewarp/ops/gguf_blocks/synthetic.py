"""Random weights in any GGUF format, for cases and benchmarks. Any bytes are valid codes."""

import functools

import torch
from torch import Tensor

from truewarp.ops.gguf_blocks import reference
from truewarp.ops.gguf_blocks.layouts import LAYOUTS
from truewarp.ops.quantization.quantized import Quantized
from truewarp.ops.verification.suite import Draw


def set_halves(blocks: Tensor, format: str, scales: Tensor, minimums: Tensor) -> None:
    """Write an fp16 scale to each of `blocks` [count, bytes], and a minimum if the format has one."""
    fields = LAYOUTS[format].fields
    views = dict(zip(fields, blocks.split(list(fields.values()), 1), strict=True))
    for name, numbers in (("scale", scales), ("minimum", minimums)):
        if name in views:
            views[name].copy_(numbers.half()[:, None].view(torch.uint8))
    if format == "IQ1_M":
        tops, shifts = views["mixed"][:, 1::2], 4 * torch.arange(4, device=blocks.device)
        tops.copy_(tops & 15 | (scales.half().view(torch.int16)[:, None] >> shifts & 15) << 4)


def _blocks(draw: Draw, format: str, count: int, scale: float) -> Tensor:
    blocks = draw.integers(0, 256, count, LAYOUTS[format].size).to(torch.uint8)
    scales, minimums = (draw.normal(count).float() * scale for _ in range(2))
    # As in a real file, the minimum roughly centres the codes.
    middle = {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}.get(format, 0)
    set_halves(blocks, format, scales, middle * (scales + minimums / 8))
    return blocks


@functools.cache
def _spread(format: str) -> float:
    """The deviation of weights whose blocks' scales have a deviation of 1."""
    return reference.decode(_blocks(Draw("cpu", torch.float32), format, 64, 1.0), format).std().item()


def random_blocks(draw: Draw, format: str, *shape: int, scale: float = 1.0) -> Quantized:
    """Return weights of `shape` whose deviation is about `scale`."""
    layout = LAYOUTS[format]
    across = shape[-1] // layout.elements
    blocks = _blocks(draw, format, torch.Size(shape[:-1]).numel() * across, scale / _spread(format))
    return Quantized(format, draw.dtype, blocks.view(*shape[:-1], across * layout.size))
