"""Checks of a product's operands, which may be floats or quantised."""

from typing import Any

from truewarp.ops.checks import FLOATS, Shape, check_shape, check_tensor
from truewarp.ops.quantization.formats import Product, find_product
from truewarp.ops.quantization.quantized import Quantized


def check_operands(
    x: Any, weight: Any, bias: Any, *, x_rows: Shape = ("...",), stack: Shape = ()
) -> Product | None:
    """Return the operators for a quantised weight, or None for floats. `stack` leads the weight's shape."""
    if isinstance(x, Quantized):
        check_shape("x", x.shape, (*x_rows, "K"))
    else:
        check_tensor("x", x, (*x_rows, "K"), FLOATS)
    dtypes, device, shape = (x.dtype,), x.device, (*stack, "N", x.shape[-1])
    product = None
    if isinstance(weight, Quantized):
        check_shape("weight", weight.shape, shape)
        product = _quantized_product(x, weight)
    else:
        check_tensor("weight", weight, shape, dtypes, device)
        if isinstance(x, Quantized):
            raise TypeError(f"weight must be quantised, because x is in {x.format}")
    if bias is not None:
        check_tensor("bias", bias, tuple(weight.shape[:-1]), dtypes, device)
    return product


def _quantized_product(x: Any, weight: Quantized) -> Product:
    if weight.dtype != x.dtype:
        raise TypeError(f"weight must stand for dtype {x.dtype}, as x does, not {weight.dtype}")
    if weight.device != x.device:
        raise ValueError(f"weight must be on {x.device} with the other arguments, not on {weight.device}")
    quantized = isinstance(x, Quantized)
    if weight.hadamard != (quantized and x.hadamard):
        raise ValueError("weight and x must both be quantised with hadamard=True, or neither")
    return find_product(x.format if quantized else None, weight.format)
