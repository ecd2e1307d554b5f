"""Checks of a product's operands, which may be floats or quantised."""

from typing import Any

from truewarp.ops.checks import FLOATS, Shape, check_shape, check_tensor
from truewarp.ops.quantization.formats import Product, find_product
from truewarp.ops.quantization.quantized import Quantized

GATES = ("silu", "gelu", "gelu_tanh")


def check_operands(
    x: Any, weight: Any, bias: Any, *, x_rows: Shape = ("...",), stack: Shape = ()
) -> Product | None:
    """Return the operators for a quantised weight, or None for floats. `stack` leads the weight's shape."""
    if isinstance(x, Quantized):
        check_shape("x", x.shape, (*x_rows, "K"))
    else:
        check_tensor("x", x, (*x_rows, "K"), FLOATS)
    check_weight("weight", weight, (*stack, "N", x.shape[-1]), x)
    product = None
    if isinstance(weight, Quantized):
        product = _quantized_product(x, weight)
    elif isinstance(x, Quantized):
        raise TypeError(f"weight must be quantised, because x is in {x.format}")
    if bias is not None:
        check_tensor("bias", bias, tuple(weight.shape[:-1]), (x.dtype,), x.device)
    return product


def check_weight(name: str, weight: Any, shape: Shape, x: Any) -> None:
    """Raise unless `weight`, quantised or not, has `shape`, and the dtype and device of `x`."""
    if not isinstance(weight, Quantized):
        check_tensor(name, weight, shape, (x.dtype,), x.device)
        return
    check_shape(name, weight.shape, shape)
    if weight.dtype != x.dtype:
        raise TypeError(f"{name} must stand for dtype {x.dtype}, as x does, not {weight.dtype}")
    if weight.device != x.device:
        raise ValueError(f"{name} must be on {x.device} with the other arguments, not on {weight.device}")


def check_gate(name: str, kind: Any) -> None:
    if not isinstance(kind, str) or kind not in GATES:
        raise ValueError(f"{name} must be one of {', '.join(GATES)}, not {kind!r}")


def gated_width(name: str, weight: Any) -> int:
    """Return the columns that a gate leaves of a product with `weight`."""
    if (rows := weight.shape[-2]) % 2:
        raise ValueError(f"{name} must have an even number of rows, half gate and half up, not {rows}")
    return rows // 2


def _quantized_product(x: Any, weight: Quantized) -> Product:
    quantized = isinstance(x, Quantized)
    if weight.hadamard != (quantized and x.hadamard):
        raise ValueError("weight and x must both be quantised with hadamard=True, or neither")
    return find_product(x.format if quantized else None, weight.format)
