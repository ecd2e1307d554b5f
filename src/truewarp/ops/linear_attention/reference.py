"""Both forms in plain PyTorch. In float64 they agree; in 16 bits they round in different places."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from truewarp.ops.precision import widen

CHUNK = 64
NORM_EPS = 1e-6
# A smaller decay is as good as zero, and the chunked form could not subtract one -inf from another.
LEAST_LOG_DECAY = -80.0


def _inverse_norms(x: Tensor, normalize: bool) -> Tensor:
    return (x.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt() if normalize else torch.ones_like(x[..., :1])


def _token(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None, normalize: bool
) -> tuple[Tensor, Tensor]:
    q, k, v = widen(q), widen(k), widen(v)
    q, k = q * _inverse_norms(q, normalize), k * _inverse_norms(k, normalize)
    state = state * log_decay.exp()
    if beta is not None:
        v = beta * (v - (state * k).sum(-1)[:, None])
    state = state + v.mT * k
    return (state * q).sum(-1)[:, None], state


def _chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None, normalize: bool
) -> tuple[Tensor, Tensor]:
    dtype = q.dtype

    def product(left: Tensor, right: Tensor) -> Tensor:
        """As matrix units multiply: operands in the inputs' dtype, and sums in fp32."""
        return widen(left.to(dtype)) @ widen(right.to(dtype))

    q_norms, k_norms = (_inverse_norms(widen(x), normalize) for x in (q, k))
    logs = log_decay.clamp(min=LEAST_LOG_DECAY).cumsum(1)
    # What is left at token i of the key that token j wrote.
    remains = (logs - logs.mT).exp().tril() * k_norms.mT
    if beta is not None:
        # Each token writes what the state and the chunk's earlier writes fail to recall: a triangular system.
        overlaps = product(k, k.mT) * remains * k_norms * beta
        strengths = torch.diag_embed(widen(beta)[..., 0])
        solution = torch.linalg.solve_triangular(overlaps, strengths, upper=False, unitriangular=True)
        v = product(solution, v - product(k, state.mT) * k_norms * logs.exp())
    out = product(q, state.mT) * q_norms * logs.exp() + product(product(q, k.mT) * remains * q_norms, v)
    return out, state * logs[:, -1:].exp() + product(v.mT * remains[:, -1:], k)


def _walk(
    step: Callable[..., tuple[Tensor, Tensor]],
    length: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    slots: Tensor,
    cu_seqlens: Tensor,
    normalize: bool,
    scale: float,
    out: Tensor,
    states: Tensor,
) -> None:
    """Take each request `length` tokens at a time. `step` gets them as [heads, tokens, width]."""
    tokens, heads = v.shape[:2]
    q, k = (x.repeat_interleave(heads // x.shape[1], 1) for x in (q, k))
    inputs = (q, k, v, log_decay.expand(tokens, heads)[..., None], None if beta is None else beta[..., None])
    bounds = cu_seqlens.clamp(0, tokens).tolist()
    for slot, start, end in zip(slots.tolist(), bounds, bounds[1:], strict=False):
        if not 0 <= slot < len(states):
            out[start:end] = 0
            continue
        state = states[slot].contiguous()
        for first in range(start, end, length):
            rows = slice(first, min(first + length, end))
            pieces = (None if x is None else x[rows].transpose(0, 1).contiguous() for x in inputs)
            read, state = step(state, *pieces, normalize)
            out[rows] = (read * scale).transpose(0, 1)
        states[slot] = state


recurrent = functools.partial(_walk, _token, 1)
chunked = functools.partial(_walk, _chunk, CHUNK)
