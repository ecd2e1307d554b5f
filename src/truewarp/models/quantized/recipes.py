"""What `quantize=` can ask for, and the group size that fits a model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from truewarp import ops
from truewarp.errors import InputError
from truewarp.ops import Quantized

# In place of a group size: one scale for each whole row.
ROW = 0
_GROUPS = (128, 64, 32)


@dataclass(frozen=True)
class Activations:
    """How a product's input is quantised. A scale never spans two tokens, which would couple them."""

    format: str
    group: int
    power_of_two: bool = False

    @property
    def _options(self) -> dict[str, Any]:
        return {"block": (1, self.group), "power_of_two": self.power_of_two}

    def of(self, x: Tensor) -> Quantized:
        return ops.quantize(x, self.format, **self._options)

    def of_gate(self, x: Tensor, kind: str) -> Quantized:
        return ops.gated_activation_quantize(x, self.format, kind=kind, **self._options)

    def of_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Any, Tensor]:
        """Return the quantised norm of the residual stream, and that stream."""
        if residual is None:
            return ops.rms_norm_quantize(x, weight, self.format, eps, **self._options), x
        return ops.rms_norm_quantize(x, weight, self.format, eps, residual=residual, **self._options)


@dataclass(frozen=True)
class Recipe:
    """Formats for the layers' matrices and their inputs. The first of `groups` is the one in use.

    With 8-bit activations the groups are theirs, and weights have a scale for each row: outliers are in
    the activations, and a second set of groups would only slow the product.
    """

    name: str
    weights: str
    groups: tuple[int, ...]
    inputs: str | None = None

    @property
    def activations(self) -> Activations | None:
        return Activations(self.inputs, self.groups[0]) if self.inputs else None

    def fitted(self, widths: Mapping[str, int]) -> "Recipe":
        """Choose the first group size that divides the width of every matrix, which are given by name."""
        for group in self.groups:
            # Kernels read rows in units of 32 columns.
            unit = max(group, 32)
            if not (misfits := [name for name, width in widths.items() if width % unit]):
                return replace(self, groups=(group,))
        raise InputError(
            f"{misfits[0]} has {widths[misfits[0]]} columns, and {self.name} needs a multiple of {unit}"
        )

    def quantize(self, weight: Tensor) -> Quantized:
        return ops.quantize(weight, self.weights, block=(1, ROW if self.inputs else self.groups[0]))


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("int8", "int8", (ROW, *_GROUPS)),
        Recipe("fp8", "fp8", (ROW, *_GROUPS)),
        Recipe("uint8", "uint8", (*_GROUPS, ROW)),
        Recipe("int4", "uint4", (*_GROUPS, ROW)),
        Recipe("int2", "uint2", (*_GROUPS, ROW)),
        Recipe("nvfp4", "nvfp4", (16,)),
        Recipe("mxfp4", "mxfp4", (32,)),
        Recipe("w8a8-int8", "int8", (*_GROUPS, ROW), inputs="int8"),
        Recipe("w8a8-fp8", "fp8", (*_GROUPS, ROW), inputs="fp8"),
    )
}


def parse_recipe(spelling: Any) -> Recipe:
    """Read a name, with a group size or "row" after a colon if it is not to be chosen."""
    name, colon, group = spelling.partition(":") if isinstance(spelling, str) else ("", "", "")
    if name not in RECIPES:
        raise InputError(f"quantize must be one of {', '.join(RECIPES)}, not {spelling!r}")
    recipe = RECIPES[name]
    if not colon:
        return recipe
    allowed = {str(size or "row"): size for size in recipe.groups}
    if group not in allowed:
        raise InputError(f"the group size of {name} must be {' or '.join(allowed)}, not {group!r}")
    return replace(recipe, name=spelling, groups=(allowed[group],))
