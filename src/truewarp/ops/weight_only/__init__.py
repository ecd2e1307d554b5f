"""Products of 16-bit activations with quantised weights, which are decoded in registers.

Importing this enters uint2, uint4 and uint8 among the formats, and its kernels among the products.
"""

from torch import Tensor

from truewarp.ops.dispatch import Operator
from truewarp.ops.quantization.formats import PRODUCTS, Format, add_formats
from truewarp.ops.quantization.layouts import LAYOUTS
from truewarp.ops.quantization.quantized import Quantized
from truewarp.ops.weight_only import packing, reference
from truewarp.ops.weight_only.kernels import Kernels
from truewarp.ops.weight_only.stored import SCHEMA, Stored

_DECODE_ROWS = Operator(
    "decode_packed_rows",
    inputs=f"{SCHEMA}, Tensor? order, Tensor? tokens",
    outputs="Tensor out",
    reference=reference.decode_rows,
    module="quantized",
    cpu="reference",
    differentiable=False,
)


def _look_up(tokens: Tensor | None, weight: Quantized, out: Tensor, callers_out: bool) -> Tensor:
    return _DECODE_ROWS((*Stored.of(weight), weight.order, tokens), (out,), callers_out=callers_out)[0]


def _dequantize(weight: Quantized, out: Tensor, callers_out: bool) -> Tensor:
    return _look_up(None, weight, out, callers_out)


def _quantize(weight: Tensor, format: str, block: tuple[int, int] | None) -> Quantized:
    if block is None:
        # The largest group that fits. If none does, the smallest says why.
        block = (1, max(group for group in packing.GROUPS if group == 32 or weight.shape[-1] % group == 0))
    return packing.round_to_nearest(weight, packing.BITS[format], block)


add_formats(
    Format(name, 8 // bits, 1, packing.check, _dequantize, _look_up, _quantize)
    for name, bits in packing.BITS.items()
)

_PRODUCT = Kernels("weight_only_linear", "quantized", reference.decode).product
PRODUCTS.update({(None, name): _PRODUCT for name in (*packing.BITS, *LAYOUTS)})
PRODUCTS["fp8", "uint4"] = _PRODUCT
