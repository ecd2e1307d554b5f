import itertools

import torch
from torch import Tensor
from torch.nn import functional

from truewarp.ops.precision import widen


def _filter(taps: list[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
    """`taps` has the tokens that meet each column of `weight`."""
    products = (widen(tap) * column for tap, column in zip(taps, widen(weight).T, strict=True))
    return functional.silu(sum(products, widen(weight.new_zeros(()) if bias is None else bias)))


def from_zeros(x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor) -> Tensor:
    """It reads no offset on the host and scatters nothing, so its gradients repeat exactly."""
    tokens, past = torch.arange(len(x), device=x.device), weight.shape[1] - 1
    offsets = cu_seqlens.long().contiguous()
    following = torch.searchsorted(offsets, tokens, right=True)
    positions = (tokens - offsets[following - 1])[:, None]
    unowned = ((following == 0) | (following == len(offsets)))[:, None]
    padded = functional.pad(widen(x), (0, 0, past, 0))
    taps = [
        padded[tap : tap + len(x)].masked_fill(unowned | (positions < past - tap), 0)
        for tap in range(past + 1)
    ]
    return _filter(taps, weight, bias).masked_fill(unowned, 0).to(x.dtype)


def from_states(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor,
    slots: Tensor,
    out: Tensor,
    states: Tensor,
) -> None:
    out.zero_()
    spans = itertools.pairwise(cu_seqlens.clamp(0, len(x)).tolist())
    for slot, (start, end) in zip(slots.tolist(), spans, strict=True):
        if 0 <= slot < len(states) and start < end:
            inputs, length = torch.cat([states[slot], x[start:end]]), end - start
            out[start:end] = _filter(
                [inputs[tap : tap + length] for tap in range(weight.shape[1])], weight, bias
            )
            states[slot] = inputs[length:]
