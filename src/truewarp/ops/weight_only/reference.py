"""Each product is the plain one on decoded weights. `decode` serves this family's own formats."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from truewarp.ops.activation.reference import activation
from truewarp.ops.gemm.reference import linear
from truewarp.ops.grouped_gemm.groups import spans
from truewarp.ops.quantization.reference import dequantize
from truewarp.ops.weight_only.packing import BITS, unpack
from truewarp.ops.weight_only.stored import Decode, Stored

# How many weights are decoded at a time, roughly.
_SLICE = 1 << 19


def decode(weight: Stored, dtype: torch.dtype) -> Tensor:
    return decode_rows(*weight, None, None).to(dtype)


def decode_rows(*arguments: Any) -> Tensor:
    """Takes a stored weight, its order and tokens. Returns the rows that those name, or all, in fp32."""
    values, *parts, order, tokens = arguments
    bits = BITS.get(Stored(values, *parts).format)
    if bits is None:
        return dequantize(values, *parts, False, tokens)  # type: ignore[call-arg]
    if tokens is not None and len(values):
        # Only the rows that are named are unpacked.
        rows = tokens.flatten().clamp(0, len(values) - 1)
        found = decode_rows(*Stored(values, *parts).rows(rows), order, None)
        return found.where((rows == tokens.flatten())[:, None], 0).view(*tokens.shape, found.shape[-1])
    stored = dequantize(unpack(values, bits), *parts, False, tokens)  # type: ignore[call-arg]
    return stored if order is None or not stored.dim() else stored[..., order.argsort()]


def _slices(decode: Decode, weight: Stored, x: Tensor) -> Iterator[tuple[slice, Tensor]]:
    count, height = len(weight.values), max(16, _SLICE // x.shape[-1])
    for first in range(0, count, height):
        rows = slice(first, min(first + height, count))
        own = rows if weight.block_rows == 1 else torch.arange(rows.start, rows.stop, device=x.device)
        yield rows, decode(weight.rows(own), x.dtype)


def multiply_slices(decode: Decode, multiply: Callable[..., Tensor], x: Tensor, *arguments: Any) -> Tensor:
    """Return the product before any gate, from `multiply` on a few decoded rows of the weight at a time."""
    *stored, bias, offsets, _gate, fp32_out = arguments
    weight = Stored(*stored)
    dtype = torch.promote_types(x.dtype, torch.float32) if fp32_out else x.dtype
    product = x.new_zeros((*x.shape[:-1], weight.values.shape[-2]), dtype=dtype)
    parts: list[tuple[Stored, Any]] = [(weight, ...)]
    if offsets is not None:
        parts = [(weight.expert(expert), rows) for expert, rows in spans(offsets, len(x))]
    for matrix, rows in parts:
        for columns, decoded in _slices(decode, matrix, x):
            biases = None if bias is None else bias[columns]
            product[rows, columns] = multiply(x[rows], decoded, biases, fp32_out)
    return product


def product(decode: Decode, x: Tensor, *arguments: Any) -> Tensor:
    sums, gate = multiply_slices(decode, linear, x, *arguments), arguments[-2]
    return activation(sums, gate, True, torch.inf) if gate else sums


def gather_columns(x: Tensor, order: Tensor) -> Tensor:
    known = (order >= 0) & (order < x.shape[-1])
    return x[..., order * known].masked_fill(~known, 0)
