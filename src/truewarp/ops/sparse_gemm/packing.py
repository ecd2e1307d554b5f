"""How fp8_sparse is stored. Of each four neighbouring elements of a row, two are kept and two are zero.

A row of K elements takes 5K/8 bytes: the K/2 kept e4m3 codes in order, and then K/8 bytes of places. Each
four has half a byte of those, the low half first: its first kept column, plus 4 times its second. That is how
the tensor cores take them.
"""

import torch
from torch import Tensor

from truewarp.ops.checks import check_tensor
from truewarp.ops.quantization.quantized import Quantized

FORMAT = "fp8_sparse"
# The shortest row whose codes and places are both whole 16-byte vectors, and its bytes.
RUN, RUN_BYTES = 128, 80
BLOCK = (1, 0)


def check_block(block: object) -> None:
    if block != BLOCK:
        raise ValueError(f"block must be {BLOCK} in {FORMAT}, a scale for each row, not {block!r}")


def check(weight: Quantized) -> None:
    check_tensor("values", weight.values, ("...", "rows", "bytes"), (torch.uint8,))
    if not weight.values.shape[-1]:
        raise ValueError(f"values must have at least {RUN_BYTES} columns in {FORMAT}")
    check_block(weight.block)
    check_tensor("scales", weight.scales, (*weight.values.shape[:-1], 1), (torch.float32,), weight.device)
    for name in ("zeros", "order", "global_scales"):
        if getattr(weight, name) is not None:
            raise ValueError(f"{name} must be None in {FORMAT}")
    if weight.hadamard:
        raise ValueError(f"hadamard must be False in {FORMAT}")


def prune(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two largest of each four in magnitude, [..., K/2], and their columns in it, [..., K/4, 2].

    Ties go to the lower column. A NaN counts as the largest, so that it is not lost.
    """
    fours = weight.unflatten(-1, (-1, 4))
    columns = fours.abs().argsort(dim=-1, descending=True, stable=True)[..., :2].sort().values
    return fours.gather(-1, columns).flatten(-2), columns


def pack(codes: Tensor, columns: Tensor) -> Tensor:
    """Return the stored rows for e4m3 `codes`, whose `columns` are as `prune` gives them."""
    first, second, third, fourth = columns.to(torch.uint8).flatten(-2).unflatten(-1, (-1, 4)).unbind(-1)
    return torch.cat((codes.view(torch.uint8), first | second << 2 | third << 4 | fourth << 6), dim=-1)


def unpack(values: Tensor) -> Tensor:
    """Return the dense e4m3 codes of stored rows."""
    kept = values.shape[-1] // 5 * 4
    codes, places = values[..., :kept].unflatten(-1, (-1, 2)), values[..., kept:]
    columns = torch.stack([places >> shift & 3 for shift in (0, 2, 4, 6)], dim=-1).view(codes.shape)
    fours = codes.new_zeros((*codes.shape[:-1], 4)).scatter_(-1, columns.long(), codes)
    return fours.flatten(-2).view(torch.float8_e4m3fn)
