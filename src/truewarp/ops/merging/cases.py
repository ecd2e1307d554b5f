import torch
from torch import Tensor

from truewarp.ops.checks import FLOATS
from truewarp.ops.merging import merge_attention
from truewarp.ops.verification.invariance import in_any_batch, in_any_layout
from truewarp.ops.verification.suite import Arguments, Call, Case, Comparisons, Draw, Suite


def _make(
    draw: Draw, rows: int, heads: int, dim: int, stack: int = 0, empty: bool = False, spread: float = 2.0
) -> Arguments:
    """Without a `stack` there is a pair. With `empty`, a third of the heads are, and hold NaN."""
    parts = draw.normal(stack or 2, rows, heads, dim)
    lses = draw.normal(*parts.shape[:-1]).float() * spread + 3.3
    if empty:
        unseen = draw.integers(0, 3, *lses.shape) == 0
        parts[unseen], lses[unseen] = torch.nan, -torch.inf
    if stack:
        return {"parts": parts, "lses": lses, "return_lse": True}
    return {
        "parts": tuple(part.clone() for part in parts),
        "lses": tuple(lse.clone() for lse in lses),
        "return_lse": True,
    }


def _among_empty_parts(call: Call) -> Comparisons:
    """A batch's longest request may decide the number of parts, so that must not matter to the others."""
    parts, lses, usual = list(call["parts"]), list(call["lses"]), call()
    yield "stacked", call(parts=torch.stack(parts), lses=torch.stack(lses)), usual

    def padded(tensors: list[Tensor], place: int, value: float) -> Tensor:
        return torch.stack([*tensors[:place], torch.full_like(tensors[0], value), *tensors[place:]])

    for place in (0, 1, len(parts)):
        outputs = call(parts=padded(parts, place, torch.nan), lses=padded(lses, place, -torch.inf))
        yield f"an empty part at {place}", outputs, usual


_ON_GPUS: Arguments = {"small": False, "dtypes": (), "gpu_dtypes": FLOATS}
_CASES = [
    Case("pair", in_any_layout, _among_empty_parts, typical=True, rows=19, heads=3, dim=128),
    Case("pair with empty heads", _among_empty_parts, rows=40, heads=3, dim=72, empty=True),
    Case("seven parts", in_any_layout, _among_empty_parts, rows=19, heads=5, dim=64, stack=7, empty=True),
    Case("one part", rows=19, heads=3, dim=512, stack=1, empty=True),
    Case("odd heads", in_any_layout, rows=19, heads=3, dim=1101, stack=3),
    Case("far apart", rows=99, heads=3, dim=64, spread=200.0),
    Case("many rows", in_any_batch, _among_empty_parts, **_ON_GPUS, rows=4099, heads=4, dim=128, empty=True),
]
SUITES = [Suite(merge_attention, _make, _CASES, per_row=("parts", "lses"))]
