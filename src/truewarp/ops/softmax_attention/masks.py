"""What attention may be told besides its tensors, its scale and whether it is causal."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from truewarp.ops.checks import FLOATS, INDICES, check_number, check_tensor
from truewarp.ops.precision import widen

SCHEMA = "int window, float soft_cap, Tensor? sinks, Tensor? key_ranges, Tensor? parents"

# No request has this many keys, and the kernels' positions are 32-bit.
_NO_WINDOW = 2**31 - 4096


class Masks(NamedTuple):
    """The last inputs of every attention operator. Each is off at its default."""

    window: int = 0
    soft_cap: float = 0.0
    sinks: Tensor | None = None
    key_ranges: Tensor | None = None
    parents: Tensor | None = None

    @property
    def any(self) -> bool:
        return bool(self.window or self.soft_cap) or not (
            self.sinks is self.key_ranges is self.parents is None
        )

    def scales(self, scale: float) -> tuple[float, float]:
        """Return the factor that a score takes inside the cap's tanh, or 0, and the one after it, in bits."""
        return scale / self.soft_cap if self.soft_cap else 0.0, (self.soft_cap or scale) / math.log(2)

    def for_triton(self, scale: float) -> tuple[Any, ...]:
        """Return the window, the factor inside the tanh and the tensors. What is None is compiled out."""
        tensors = (None if x is None else x.contiguous() for x in self[2:])
        return self.window or None, self.scales(scale)[0] or None, *tensors


NO_MASKS = Masks()


def check_masks(
    q: Tensor,
    causal: bool,
    window: int | None,
    soft_cap: float | None,
    sinks: Tensor | None,
    key_ranges: Tensor | None,
    parents: Tensor | None,
) -> Masks:
    if window is None and soft_cap is None and sinks is None and key_ranges is None and parents is None:
        return NO_MASKS
    if not causal and (window is not None or parents is not None):
        raise ValueError(
            f"{'parents' if window is None else 'window'} needs causal=True; "
            "soft_cap, sinks and key_ranges are supported without it"
        )
    if sinks is not None:
        check_tensor("sinks", sinks, (q.shape[1],), FLOATS, q.device)
        sinks = widen(sinks)
    if key_ranges is not None:
        check_tensor("key_ranges", key_ranges, (q.shape[0], 2), INDICES, q.device)
    if parents is not None:
        check_tensor("parents", parents, (q.shape[0],), INDICES, q.device)
        if key_ranges is not None:
            raise ValueError(
                "parents cannot be used with key_ranges; window, soft_cap and sinks are supported"
            )
    return Masks(
        0 if window is None else min(check_number("window", window, 1, integer=True), _NO_WINDOW),
        0.0 if soft_cap is None else check_number("soft_cap", soft_cap, 1e-3, 1e6),
        sinks,
        key_ranges,
        parents,
    )
