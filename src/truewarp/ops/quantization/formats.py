"""The formats of `Quantized`, and which of them can be multiplied. Each family enters its own on import."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Format:
    """`elements` of a row take `stored` entries of `values`, and a row holds a whole number of such runs."""

    name: str
    elements: int
    stored: int
    # Given a `Quantized`, raises unless its tensors fit together. It reads none of their values.
    check: Callable[[Any], None]
    # These take what the public functions do, once checked, and end with `out` and `callers_out`.
    dequantize: Callable[..., Tensor]
    embedding: Callable[..., Tensor] | None = None
    # (x, format, block or None), for a format that other code than `quantize`'s own kernel produces.
    quantize: Callable[..., Any] | None = None


@dataclasses.dataclass(frozen=True)
class Product:
    """The operators for one format of `x` and one of the weight.

    Each gets arguments whose shapes, dtypes and devices agree, refuses the scale layouts that it lacks,
    and returns `out` filled. Without `gated_linear`, the product and the activation run apart.
    """

    # (x, weight, bias, out, callers_out)
    linear: Callable[..., Tensor]
    # (x, weight, bias, kind, out, callers_out)
    gated_linear: Callable[..., Tensor] | None = None
    # (x, weight, offsets, kind or None, out, callers_out)
    grouped_linear: Callable[..., Tensor] | None = None


FORMATS: dict[str, Format] = {}
# By the formats of `x`, which is None for floats, and of the weight.
PRODUCTS: dict[tuple[str | None, str], Product] = {}


def add_formats(formats: Iterable[Format]) -> None:
    FORMATS.update({each.name: each for each in formats})


def find_format(name: Any) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {name!r}")
    return FORMATS[name]


def find_product(x_format: str | None, weight_format: str) -> Product:
    if (x_format, weight_format) not in PRODUCTS:
        partners = [x or "floats" for x, weight in PRODUCTS if weight == weight_format]
        if not partners:
            raise TypeError(f"weight is in {weight_format}, which no kernel multiplies")
        wanted, given = " or ".join(partners), x_format or "floats"
        raise TypeError(f"x must be in {wanted} for a weight in {weight_format}, not in {given}")
    return PRODUCTS[x_format, weight_format]
