"""Weights as unsigned codes of 2, 4 or 8 bits: each stands for `(code - zero) * scale`, rounded once.

Codes fill bytes from the lowest bit up. Those of 8 bits are in order. Narrower ones are shuffled within each
run of 32 columns, so that a lane of a matrix instruction finds its eight side by side: column
`8 * i + 2 * lane + half` is at place `8 * lane + 4 * half + i`.
"""

import torch
from torch import Tensor

from truewarp.ops.checks import check_tensor
from truewarp.ops.quantization.quantized import Quantized

BITS = {"uint2": 2, "uint4": 4, "uint8": 8}
RUN = 32
GROUPS = (32, 64, 128)


def pack(codes: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return codes.contiguous()
    shuffled = codes.unflatten(-1, (-1, 4, 8)).transpose(-1, -2).flatten(-3)
    fields = shuffled.unflatten(-1, (-1, 8 // bits)) % (1 << bits)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
    return (fields << shifts).sum(-1, dtype=torch.uint8)


def unpack(values: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return values
    fields = [(values >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    return torch.stack(fields, -1).flatten(-2).unflatten(-1, (-1, 8, 4)).transpose(-1, -2).flatten(-3)


def _count_groups(columns: int, block: tuple[int, int]) -> int:
    if block not in [(1, group) for group in (0, *GROUPS)] or not all(
        isinstance(size, int) for size in block
    ):
        raise ValueError(f"block must be (1, 32), (1, 64), (1, 128) or a whole row, (1, 0), not {block}")
    unit = block[1] or RUN
    if columns % unit or not columns:
        raise ValueError(f"block {block} needs a positive multiple of {unit} columns, not {columns}")
    return columns // block[1] if block[1] else 1


def check(weight: Quantized) -> None:
    check_tensor("values", weight.values, ("...", "bytes"), (torch.uint8,))
    *rows, columns = weight.shape
    shape = (*rows, _count_groups(columns, weight.block))
    check_tensor("scales", weight.scales, shape, (weight.dtype,), weight.device)
    check_tensor("zeros", weight.zeros, shape, (torch.uint8,), weight.device)
    if weight.order is not None:
        check_tensor("order", weight.order, (columns,), (torch.int32, torch.int64), weight.device)
    if weight.global_scales is not None or weight.hadamard:
        raise ValueError(f"{weight.format} takes neither global_scales nor hadamard")


def from_codes(
    codes: Tensor, scales: Tensor, zeros: Tensor, bits: int, order: Tensor | None = None
) -> Quantized:
    """Pack uint8 `codes` [..., N, K], with `scales` and uint8 `zeros` [..., N, groups].

    The weight has the dtype of `scales`. Only a code's low `bits` count, and a zero may be up to `2**bits`.
    Column `i` of `codes` is the weight's column `order[i]`, as with GPTQ's activation order.
    """
    if bits not in BITS.values():
        raise ValueError(f"bits must be 2, 4 or 8, not {bits!r}")
    check_tensor("codes", codes, ("...", "K"), (torch.uint8,))
    if not isinstance(scales, Tensor) or not scales.dim():
        raise TypeError("scales must be a tensor with at least one dimension")
    columns, groups = codes.shape[-1], scales.shape[-1]
    if groups != 1 and columns not in [groups * group for group in GROUPS]:
        raise ValueError(
            f"scales must have one entry, or one for each 32, 64 or 128 of {columns} columns, not {groups}"
        )
    block = (1, columns // groups if groups > 1 else columns * (columns in GROUPS))
    _count_groups(columns, block)
    return Quantized(
        f"uint{bits}", scales.dtype, pack(codes, bits), scales, zeros=zeros, block=block, order=order
    )


def round_to_nearest(weight: Tensor, bits: int, block: tuple[int, int]) -> Quantized:
    """Spread the codes over each group's range, widened to hold 0."""
    groups, top = _count_groups(weight.shape[-1], block), (1 << bits) - 1
    # The fp32 copies of a large weight would be several times its size.
    chunks = weight.detach().flatten(0, -2).split(max(1, (1 << 22) // weight.shape[-1]))
    values, scales, zeros = (
        torch.cat(parts).view(*weight.shape[:-1], parts[0].shape[1])
        for parts in zip(*(_round_rows(chunk, bits, groups, top) for chunk in chunks), strict=True)
    )
    return Quantized(f"uint{bits}", weight.dtype, values, scales, zeros=zeros, block=block)


def _round_rows(rows: Tensor, bits: int, groups: int, top: int) -> tuple[Tensor, Tensor, Tensor]:
    grouped = rows.float().unflatten(-1, (groups, -1))
    low, high = grouped.amin(-1).clamp(max=0), grouped.amax(-1).clamp(min=0)
    # Rounded down, a scale would clip the ends of the range. Rounding up also keeps it above zero.
    wanted = high / top - low / top
    scales = wanted.to(rows.dtype)
    short = (scales < wanted) | (scales == 0)
    scales = torch.where(short, scales.nextafter(torch.full_like(scales, torch.inf)), scales)
    # Rounding away from zero must not pass the dtype's largest number.
    most = (scales.new_full((), torch.finfo(rows.dtype).max).float() / scales.float()).floor()
    steps = (grouped / scales[..., None]).round().clamp(-most[..., None], most[..., None])
    # A scale that is not finite marks its group, whatever the codes are.
    zeros = (-low / scales).round().minimum(most).nan_to_num(0).clamp(0, top)
    codes = (steps + zeros[..., None]).nan_to_num(0).clamp(0, top)
    return pack(codes.flatten(-2).to(torch.uint8), bits), scales, zeros.to(torch.uint8)
