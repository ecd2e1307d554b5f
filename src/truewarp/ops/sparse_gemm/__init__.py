"""Products of FP8 activations with 2:4 sparse FP8 weights, on the sparse tensor cores.

Importing this enters fp8_sparse among the formats, and its kernels among the products.
"""

import torch
from torch import Tensor

from truewarp.ops.dispatch import Operator
from truewarp.ops.quantization import Quantized, quantize
from truewarp.ops.quantization.formats import PRODUCTS, Format, Product, add_formats
from truewarp.ops.quantization.layouts import WHOLE_MATRIX, Block
from truewarp.ops.sparse_gemm import packing, reference
from truewarp.ops.sparse_gemm.packing import BLOCK, FORMAT, RUN, RUN_BYTES

_LINEAR = Operator(
    "sparse_linear",
    inputs="Tensor x, Tensor x_scales, Tensor weight, Tensor weight_scales, Tensor? bias",
    outputs="Tensor out",
    reference=reference.linear,
    triton="truewarp.ops.sparse_gemm.launch:linear",
    offer="hopper_sparse_linear",
    module="quantized",
    cpu="reference",
    differentiable=False,
)


def _quantize(weight: Tensor, format: str, block: Block | None) -> Quantized:
    packing.check_block(BLOCK if block is None else block)
    *leading, width = weight.shape
    if width % RUN or not width:
        raise ValueError(f"x must have a positive multiple of {RUN} columns in {FORMAT}, not {width}")
    values, scales = [], []
    for rows in weight.flatten(0, -2).split(reference.SLICE):
        kept, columns = packing.prune(rows)
        rounded = quantize(kept, "fp8")
        values.append(packing.pack(rounded.values, columns))
        assert rounded.scales is not None
        scales.append(rounded.scales)
    stored = torch.cat(values).view(*leading, width // RUN * RUN_BYTES)
    return Quantized(FORMAT, weight.dtype, stored, torch.cat(scales).view(*leading, 1))


def _dequantize(weight: Quantized, out: Tensor, callers_out: bool) -> Tensor:
    assert weight.scales is not None
    for start in range(0, out.shape[-2], reference.SLICE):
        rows = (..., slice(start, start + reference.SLICE), slice(None))
        out[rows] = reference.dequantize(weight.values[rows], weight.scales[rows])
    return out


def _linear(x: Quantized, weight: Quantized, bias: Tensor | None, out: Tensor, callers_out: bool) -> Tensor:
    if x.block not in (BLOCK, WHOLE_MATRIX):
        raise ValueError(
            f"x must have a scale for each row or for all when weight is in {FORMAT}, not block {x.block}"
        )
    assert x.scales is not None
    values, scales = x.values, x.scales.expand(*out.shape[:-1], 1)
    if out.dim() == 2:
        return _LINEAR((values, scales, weight.values, weight.scales, bias), (out,), callers_out=callers_out)[
            0
        ]
    scales = scales.reshape(-1, 1)
    inputs = (values.reshape(len(scales), values.shape[-1]), scales, weight.values, weight.scales, bias)
    flat = _LINEAR(inputs, (out.new_empty((len(scales), len(weight))),))[0].view(out.shape)
    return out.copy_(flat) if callers_out else flat


add_formats([Format(FORMAT, RUN, RUN_BYTES, packing.check, _dequantize, quantize=_quantize)])
PRODUCTS["fp8", FORMAT] = Product(_linear)
