"""What attention needs to know of a quantised cache besides its codes."""

from typing import Any, NamedTuple

from torch import Tensor

SCHEMA = "Tensor k_scales, Tensor? k_zeros, Tensor v_scales, Tensor? v_zeros, str int8_products"
INT8_PRODUCTS = ("qk", "qk_pv")
# With "qk_pv", a query's weights share a scale within each run of this many keys.
WEIGHT_RUN = 64


class Coding(NamedTuple):
    """These follow the inputs of plain attention."""

    k_scales: Tensor
    k_zeros: Tensor | None
    v_scales: Tensor
    v_zeros: Tensor | None
    int8_products: str

    def for_triton(self) -> tuple[Any, ...]:
        """Return the keys' scales and zeros, then the values', each with its strides or else None."""
        return tuple(None if part is None else (part, *part.stride()[:3]) for part in self[:4])  # type: ignore[union-attr]


def split(inputs: tuple[Any, ...]) -> tuple[tuple[Any, ...], Coding]:
    count = len(Coding._fields)
    return inputs[:-count], Coding(*inputs[-count:])
