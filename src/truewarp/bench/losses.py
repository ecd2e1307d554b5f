"""Rows of `linear_logprobs` with its backward: the time of both, and the memory that they take."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from truewarp import ops
from truewarp.bench import timing
from truewarp.bench.operators import confirmed
from truewarp.bench.results import Ceilings, Row
from truewarp.bench.workloads import Workload, matrix_flops
from truewarp.ops.verification.suite import Outputs

# (hidden, weight, tokens) -> a log-prob for each token.
Scorer = Callable[[Tensor, Tensor, Tensor], Tensor]

# A longer batch's logits, with their log-softmax and its gradient, would not fit a GPU.
_TORCH_ROWS = 8192
# Of a row's norm. The peers round their logits to bf16, which moves a probability by up to 6%.
_TOLERANCE = 2**-3
_COMPARED_ROWS = 4096


def _torch(hidden: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
    def score(hidden: Tensor, tokens: Tensor) -> Tensor:
        logprobs = functional.linear(hidden, weight).log_softmax(-1, dtype=torch.float32)
        return logprobs.gather(1, tokens[:, None])[:, 0]

    if len(hidden) <= _TORCH_ROWS:
        return score(hidden, tokens)
    chunks = zip(hidden.split(_TORCH_ROWS), tokens.split(_TORCH_ROWS), strict=True)
    return torch.cat([checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks])


def _liger(hidden: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return -LigerFusedLinearCrossEntropyLoss(reduction="none")(weight, hidden, tokens)


_PEERS: dict[str, dict[str, Scorer]] = {"cuda": {"Liger": _liger, "torch": _torch}, "cpu": {"torch": _torch}}


def _agree(ours: Outputs, theirs: Outputs) -> bool:
    for pair in zip(ours, theirs, strict=True):
        pieces = (each.reshape(len(each), -1).split(_COMPARED_ROWS) for each in pair)
        for mine, other in zip(*pieces, strict=True):
            wide = mine.float()
            if not ((wide - other).norm(dim=1) <= _TOLERANCE * wide.norm(dim=1)).all():
                return False
    return True


def _with_extra_bytes(device: torch.device, step: Callable[[], Outputs]) -> tuple[Outputs, int | None]:
    """Return the step's results, and on a GPU how far its peak memory went beyond its gradients."""
    if device.type != "cuda":
        return step(), None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    results = step()
    peak = torch.cuda.max_memory_allocated(device) - before
    return results, peak - sum(gradient.nbytes for gradient in results[1:])


def measure(workload: Workload, device: torch.device, ceilings: Ceilings) -> Row:
    row = Row("with_backward", workload.name)
    with timing.measuring(device), warnings.catch_warnings(action="ignore"):
        call = workload.call(device)
        leaves, tokens = (call["hidden"].requires_grad_(), call["weight"].requires_grad_()), call["tokens"]
        upstream = call.draw.normal(len(tokens)).float()

        def step(scorer: Scorer) -> Outputs:
            logprobs = scorer(*leaves, tokens)
            return logprobs.detach(), *torch.autograd.grad(logprobs, leaves, upstream)

        steps = {"truewarp": functools.partial(step, ops.linear_logprobs)}
        ours, extra = _with_extra_bytes(device, steps["truewarp"])
        extras = {"extra_bytes": extra}

        def prepare(peer: Scorer) -> tuple[Scorer, int | None] | None:
            theirs, extra = _with_extra_bytes(device, functools.partial(step, peer))
            return (peer, extra) if _agree(ours, theirs) else None

        for name, (peer, extra) in confirmed(row, _PEERS[device.type].items(), prepare):
            steps[name], extras[f"{name} extra_bytes"] = functools.partial(step, peer), extra
        # These are eager calls, because Liger waits for the GPU and so cannot be captured.
        row.seconds, *times = timing.race(device, [timing.Loop(run, 1, ()) for run in steps.values()])
    row.peers = dict(zip(list(steps)[1:], times, strict=True))
    row.facts |= {name: count for name, count in extras.items() if count is not None}
    # The logits and each gradient are a product of one size. Computing the logits again is not useful work.
    row.ceiling_share = 3 * matrix_flops(workload) / ceilings.matmul_flops / row.seconds
    return row
