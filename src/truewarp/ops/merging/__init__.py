"""Joining the results of attention over separate sets of keys."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from truewarp.ops.checks import FLOATS, check_like, check_pair, check_tensor, result_like
from truewarp.ops.dispatch import Operator
from truewarp.ops.merging import reference

Parts = Tensor | tuple[Tensor, Tensor]

# A first part and a stack of later ones describe both a pair and a stack, without a copy.
_MERGE = Operator(
    "merge_attention",
    inputs="Tensor first, Tensor later, Tensor first_lse, Tensor later_lses",
    outputs="Tensor out, Tensor? lse",
    reference=reference.merge_attention,
    module="attention",
    cpu="reference",
)


def _split_pairs(parts: Any, lses: Any) -> tuple[Tensor, ...]:
    if len(parts) != 2:
        raise TypeError("parts must be a pair of tensors, or any number of parts stacked in one tensor")
    (first, second), (first_lse, second_lse) = parts, check_pair("lses", lses)
    check_tensor("parts", first, ("...", "dim"), FLOATS)
    check_like("parts[1]", second, first.shape, first)
    for lse in (first_lse, second_lse):
        check_tensor("lses", lse, first.shape[:-1], (torch.float32,), first.device)
    return first, second[None], first_lse, second_lse[None]


def _split_stacks(parts: Any, lses: Any) -> tuple[Tensor, ...]:
    check_tensor("parts", parts, ("...", "dim"), FLOATS)
    if parts.dim() < 2 or not parts.shape[0]:
        raise ValueError(
            f"parts must have shape [parts, ..., dim] with a part or more, not {list(parts.shape)}"
        )
    check_tensor("lses", lses, parts.shape[:-1], (torch.float32,), parts.device)
    return parts[0], parts[1:], lses[0], lses[1:]


@overload
def merge_attention(
    parts: Parts, lses: Parts, *, return_lse: Literal[False] = ..., out: Tensor | None = ...
) -> Tensor: ...
@overload
def merge_attention(
    parts: Parts, lses: Parts, *, return_lse: Literal[True], out: Tensor | None = ...
) -> tuple[Tensor, Tensor]: ...
def merge_attention(parts: Parts, lses: Parts, *, return_lse: bool = False, out: Tensor | None = None) -> Any:
    """Return the attention over all the keys, from the attention over each part of them.

    `parts` is a pair of [..., dim] tensors, or one of [parts, ..., dim]. `lses` holds their fp32 natural
    log-sum-exps in the same way, without `dim`, as `attention(return_lse=True)` gives them. `out` may be
    one of the parts.

    The parts are added from first to last in fp32, and rounded once. One whose log-sum-exp is -inf changes
    no bit, whatever it holds. If all are so, the result is zero with a log-sum-exp of -inf.

    On a GPU a row has the same bits in any batch, but they are not those of one attention over all the
    keys. A CPU runs the reference, with no promise about bits. Gradients are the reference's.
    """
    inputs = (_split_pairs if isinstance(parts, (tuple, list)) else _split_stacks)(parts, lses)
    first = inputs[0]
    if not first.shape[-1]:
        raise ValueError("parts has heads of size 0")
    lse = first.new_empty(first.shape[:-1], dtype=torch.float32) if return_lse else None
    outputs = _MERGE(inputs, (result_like(out, first), lse), callers_out=out is not None)
    return outputs if return_lse else outputs[0]
