import torch
from torch import Tensor

from truewarp.ops.precision import widen


def merge_attention(
    first: Tensor, later: Tensor, first_lse: Tensor, later_lses: Tensor
) -> tuple[Tensor, Tensor]:
    parts, lses = (
        widen(torch.cat([first[None], later])).contiguous(),
        torch.cat([first_lse[None], later_lses]),
    )
    top = lses.detach().amax(0)
    unseen = top == -torch.inf
    # What is empty is replaced before any arithmetic, so that no gradient is NaN either.
    weights = (lses - top.masked_fill(unseen, 0)).exp()
    total = sum(weights[1:], weights[0]).masked_fill(unseen, 1)
    terms = weights[..., None] * parts.masked_fill(lses[..., None] == -torch.inf, 0)
    merged = sum(terms[1:], terms[0]) / total[..., None]
    # Flattening makes the upstream gradient contiguous, so that its strides cannot reorder a sum.
    return merged.flatten().view(first.shape).to(first.dtype), top + total.log()
