"""GGUF's block formats: the fields of each, and the code books that some of them index."""

from typing import NamedTuple

import torch
from torch import Tensor

from truewarp.errors import TruewarpError


class Layout(NamedTuple):
    """A block of `elements` weights, as its fields in order and the bytes of each."""

    elements: int
    fields: dict[str, int]

    @property
    def size(self) -> int:
        return sum(self.fields.values())


# `scale` and `minimum` are the block's own, in fp16. `factors` are the small integers by which each group of
# weights multiplies them. `low` and `high` are the bits of the codes, or of the code book's indices.
LAYOUTS = {
    "Q4_0": Layout(32, {"scale": 2, "low": 16}),
    "Q4_1": Layout(32, {"scale": 2, "minimum": 2, "low": 16}),
    "Q5_0": Layout(32, {"scale": 2, "high": 4, "low": 16}),
    "Q5_1": Layout(32, {"scale": 2, "minimum": 2, "high": 4, "low": 16}),
    "Q8_0": Layout(32, {"scale": 2, "low": 32}),
    "Q2_K": Layout(256, {"factors": 16, "low": 64, "scale": 2, "minimum": 2}),
    "Q3_K": Layout(256, {"high": 32, "low": 64, "factors": 12, "scale": 2}),
    "Q4_K": Layout(256, {"scale": 2, "minimum": 2, "factors": 12, "low": 128}),
    "Q5_K": Layout(256, {"scale": 2, "minimum": 2, "factors": 12, "high": 32, "low": 128}),
    "Q6_K": Layout(256, {"low": 128, "high": 64, "factors": 16, "scale": 2}),
    "IQ1_S": Layout(256, {"scale": 2, "low": 32, "mixed": 16}),
    "IQ1_M": Layout(256, {"low": 32, "high": 16, "mixed": 8}),
    "IQ2_XXS": Layout(256, {"scale": 2, "mixed": 64}),
    "IQ2_XS": Layout(256, {"scale": 2, "mixed": 64, "factors": 8}),
    "IQ2_S": Layout(256, {"scale": 2, "low": 32, "signs": 32, "high": 8, "factors": 8}),
    "IQ3_XXS": Layout(256, {"scale": 2, "low": 64, "mixed": 32}),
    "IQ3_S": Layout(256, {"scale": 2, "low": 64, "high": 8, "signs": 32, "factors": 4}),
    "IQ4_NL": Layout(32, {"scale": 2, "low": 16}),
    "IQ4_XS": Layout(256, {"scale": 2, "factors": 6, "low": 128}),
}


# A plain mapping, unlike functools' cache, is one that torch.compile can read.
_CODE_BOOKS: dict[tuple[str, torch.device], Tensor] = {}


def code_book(format: str, device: torch.device) -> Tensor | None:
    """Return an IQ format's table as int8 [entries, weights in an entry], and None for any other format."""
    if not format.startswith("IQ"):
        return None
    if (format, device) not in _CODE_BOOKS:
        _CODE_BOOKS[format, device] = _read_code_book(format).to(device, torch.int8)
    return _CODE_BOOKS[format, device]


def _read_code_book(format: str) -> Tensor:
    try:
        from gguf import quants
    except ImportError:
        raise TruewarpError(f"{format} takes its code book from the gguf package: pip install gguf") from None
    if format.startswith("IQ4"):
        return torch.tensor(quants.IQ4_NL.kvalues, device="cpu")[:, None]
    source = getattr(quants, format)
    source.init_grid()
    return torch.from_numpy(source.grid).view(source.grid_shape)
