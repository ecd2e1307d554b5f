"""The formats of a quantised cache. Each head of each token has a scale, and in uint4 a zero point."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truewarp.ops.checks import Shape, check_like, check_shape
from truewarp.ops.quantization import reference
from truewarp.ops.quantization.quantized import Quantized
from truewarp.ops.weight_only import packing

Cache = Tensor | Quantized
# The codes, the scales and the zeros.
Parts = tuple[Tensor, Tensor, Tensor | None]

CODES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "uint4": torch.uint8}
MAX_HEAD_SIZE = 256
_FORMATS = {dtype: format for format, dtype in CODES.items()}


def format_of(codes: Tensor) -> str:
    return _FORMATS[codes.dtype]


def parts_of(cache: Quantized) -> Parts:
    assert cache.scales is not None
    return cache.values, cache.scales, cache.zeros


def from_parts(dtype: torch.dtype, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Quantized:
    return Quantized(format_of(codes), dtype, codes, scales, zeros=zeros)


def _head_parts(format: str, dim: int, dtype: torch.dtype) -> list[tuple[int, torch.dtype]]:
    """Return the width and the dtype of each part that holds one head."""
    if format == "uint4":
        return [(dim // 2, torch.uint8), (1, dtype), (1, torch.uint8)]
    return [(dim, CODES[format]), (1, torch.float32)]


def cache_in(memory: Tensor, format: str, shape: Sequence[int], dtype: torch.dtype) -> Quantized:
    """Return a cache [..., page_size, heads, dim] whose parts are views of the bytes `memory`.

    Within a page, each head's tokens lie together. Attention reads one head at a time, and so uses the
    whole of each sector of scales that it fetches.
    """
    *pages, page_size, heads, dim = shape
    parts, rows = _head_parts(format, dim, dtype), math.prod(shape[:-1])
    regions = memory.split([rows * width * kind.itemsize for width, kind in parts])
    views = [
        region.view(kind).view(*pages, heads, page_size, width).transpose(-3, -2)
        for region, (width, kind) in zip(regions, parts, strict=True)
    ]
    return from_parts(dtype, *views)


def head_bytes(format: str, dim: int, dtype: torch.dtype) -> int:
    return sum(width * kind.itemsize for width, kind in _head_parts(format, dim, dtype))


def empty_cache(format: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Quantized:
    count = math.prod(shape[:-1]) * head_bytes(format, shape[-1], dtype)
    return cache_in(torch.empty(count, dtype=torch.uint8, device=device), format, shape, dtype)


def head_size_unit(format: str) -> int:
    return packing.RUN if format == "uint4" else 8


def encode(heads: Tensor, format: str) -> Parts:
    """What `quantize` gives with a scale for each row, in plain PyTorch."""
    if format == "uint4":
        return parts_of(packing.round_to_nearest(heads, 4, (1, 0)))
    codes, scales, *_ = reference.quantize(heads, format, 1, 0, None, None, False, False, False, None)
    assert scales is not None
    return codes, scales, None


def decode(codes: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> Tensor:
    """What `dequantize` gives, in plain PyTorch: one product in fp32, rounded to `dtype`."""
    steps = codes.float() if zeros is None else packing.unpack(codes, 4).float() - zeros
    return (steps * scales).to(dtype)


def check_caches(k_cache: Any, v_cache: Any, shape: Shape, like: Tensor) -> None:
    """Raise unless the caches have one `shape` and one format, and the dtype and device of `like`."""
    if not isinstance(k_cache, Quantized) and not isinstance(v_cache, Quantized):
        check_like("k_cache", k_cache, shape, like)
        check_like("v_cache", v_cache, k_cache.shape, like)
        return
    _check_quantized("k_cache", k_cache, shape, like)
    _check_quantized("v_cache", v_cache, k_cache.shape, like)
    if v_cache.format != k_cache.format:
        raise TypeError(f"v_cache must be in {k_cache.format} as k_cache is, not in {v_cache.format}")


def _check_quantized(name: str, cache: Any, shape: Shape, like: Tensor) -> None:
    if not isinstance(cache, Quantized):
        raise TypeError(f"{name} must be a Quantized as the other cache is, not {type(cache).__name__}")
    if cache.format not in CODES:
        raise TypeError(f"{name} must be in {' or '.join(CODES)}, not in {cache.format}")
    if cache.dtype != like.dtype:
        raise TypeError(f"{name} must have dtype {like.dtype}, not {cache.dtype}")
    if cache.device != like.device:
        raise ValueError(f"{name} must be on {like.device} with the other arguments, not on {cache.device}")
    check_shape(name, cache.shape, shape)
    dim, unit = like.shape[-1], head_size_unit(cache.format)
    if dim % unit or dim > MAX_HEAD_SIZE:
        raise ValueError(
            f"{name} has head size {dim}; {cache.format} supports multiples of {unit} up to {MAX_HEAD_SIZE}"
        )
    if cache.block[0] != 1 or 0 < cache.block[1] < dim:
        raise ValueError(
            f"{name} must have block (1, 0), a scale for each head of a token, not {cache.block}"
        )
    if cache.hadamard or cache.order is not None or (cache.format == "int8" and cache.zeros is not None):
        raise ValueError(f"{name} must have no hadamard and no order, and zeros only in uint4")
