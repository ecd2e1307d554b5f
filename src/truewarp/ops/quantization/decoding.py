"""Enters int8, FP8, NVFP4 and MXFP4 among the formats, with the operator that decodes them."""

from torch import Tensor

from truewarp.ops.dispatch import Operator
from truewarp.ops.quantization import layouts, reference
from truewarp.ops.quantization.formats import Format, add_formats
from truewarp.ops.quantization.quantized import Quantized

_DEQUANTIZE = Operator(
    "dequantize",
    inputs="Tensor values, Tensor scales, Tensor? zeros, Tensor? global_scales, str format, int block_rows, "
    "int block_columns, bool hadamard, Tensor? tokens",
    outputs="Tensor out",
    reference=reference.dequantize,
    module="quantized",
    cpu="reference",
    differentiable=False,
)


def _look_up(tokens: Tensor | None, q: Quantized, out: Tensor, callers_out: bool) -> Tensor:
    inputs = (q.values, q.scales, q.zeros, q.global_scales, q.format, *q.block, q.hadamard, tokens)
    return _DEQUANTIZE(inputs, (out,), callers_out=callers_out)[0]


def _dequantize(q: Quantized, out: Tensor, callers_out: bool) -> Tensor:
    return _look_up(None, q, out, callers_out)


add_formats(
    Format(name, layout.codes_per_byte, 1, layouts.check, _dequantize, embedding=_look_up)
    for name, layout in layouts.LAYOUTS.items()
)
