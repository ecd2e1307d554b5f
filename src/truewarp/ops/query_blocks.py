"""Keeps the memory of an attention's reference, and of its gradients, linear in the length."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truewarp.ops.precision import widen

SCORES_AT_ONCE = 1 << 25

# (rows, q[rows], *shared) -> their outputs and log-sum-exps.
Attend = Callable[..., tuple[Tensor, Tensor]]


def queries_at_once(heads: int, keys: int) -> int:
    return max(SCORES_AT_ONCE // (heads * keys), 1)


def in_blocks(attend: Attend, size: int, q: Tensor, *shared: Tensor | None) -> tuple[Tensor, Tensor]:
    """Attend with `size` queries at a time. The backward computes each block again rather than keep it.

    `attend` must get all its tensors through `shared`, as torch.func does not follow those of a closure.
    """
    if len(q) <= size:
        return attend(slice(0, len(q)), q, *shared)
    blocks = [slice(first, min(first + size, len(q))) for first in range(0, len(q), size)]
    return _Recomputed.apply(attend, blocks, q, *shared)


class _Recomputed(torch.autograd.Function):
    """torch's own checkpointing does not work under torch.func, which differentiates the references."""

    @staticmethod
    def forward(attend: Attend, blocks: list[slice], q: Tensor, *shared: Any) -> tuple[Tensor, Tensor]:
        outs, lses = zip(*(attend(rows, q[rows], *shared) for rows in blocks), strict=True)
        return torch.cat(outs), torch.cat(lses)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.attend, ctx.blocks, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, *shared = ctx.saved_tensors
        varied = {i: x for i, x in enumerate(shared) if ctx.needs_input_grad[3 + i]}

        def block(rows: slice, q: Tensor, varied: dict[int, Tensor]) -> tuple[Tensor, Tensor]:
            return ctx.attend(rows, q, *(varied.get(i, x) for i, x in enumerate(shared)))

        d_q, sums = torch.empty_like(q), {i: torch.zeros_like(widen(x)) for i, x in varied.items()}
        for rows in ctx.blocks:
            pull_back = torch.func.vjp(functools.partial(block, rows), q[rows], varied)[1]
            d_q[rows], terms = pull_back((d_out[rows], d_lse[rows]))
            for i, term in terms.items():
                sums[i] += term
        return None, None, d_q, *(sums[i].to(x.dtype) if i in sums else None for i, x in enumerate(shared))
