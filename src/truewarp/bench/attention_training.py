"""Attention as training calls it: forward and backward, and on a prompt that several samples share."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.utils import deterministic

from truewarp.bench import timing
from truewarp.bench.operators import confirmed
from truewarp.bench.peers import from_torch
from truewarp.bench.results import Ceilings, Row
from truewarp.bench.workloads import (
    ATTENTION_TRAINING,
    BACKWARD,
    DETERMINISTIC_FLASH,
    UNSHARED,
    Workload,
    another,
    matrix_flops,
)
from truewarp.errors import TruewarpError
from truewarp.ops.verification.invariance import difference
from truewarp.ops.verification.suite import Call, Outputs

# The backward needs five matrix products to the forward's two.
_WORK_WITH_BACKWARD = 3.5
_TOLERANCE = 2**-5

_Step = Callable[[Call], Outputs]


def _with_backward(forward: _Step, upstream: Tensor, call: Call) -> Outputs:
    call = call.map(lambda tensor: tensor.detach().requires_grad_(), ("q", "k", "v"))
    (out,) = forward(call)
    leaves = call["q"], call["k"], call["v"]
    return out.detach(), *torch.autograd.grad(out, leaves, upstream.view(out.shape))


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    """This mode would also fill every new tensor with NaN, for which the peer is not charged."""
    before = torch.get_deterministic_debug_mode(), deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.set_deterministic_debug_mode("error")
    deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before[0])
        deterministic.fill_uninitialized_memory = before[1]  # type: ignore[attr-defined]


def _torch_peers(upstream: Tensor) -> Mapping[str, _Step]:
    def step(backend: SDPBackend) -> _Step:
        return functools.partial(
            _with_backward, lambda call: (from_torch.attention(call, backend)(),), upstream
        )

    flash = step(SDPBackend.FLASH_ATTENTION)
    return {
        DETERMINISTIC_FLASH: _deterministic()(flash),
        "torch flash": flash,
        "cuDNN": step(SDPBackend.CUDNN_ATTENTION),
    }


def _close(ours: Outputs, theirs: Outputs) -> bool:
    """Compare each head, relative to the largest.

    The peers take each row's `sum(d_out * out)` from the rounded output. For a query that sees few keys,
    that error can be as large as its gradient.
    """
    for mine, other in zip(ours, theirs, strict=True):
        sizes, errors = (x.float().norm(dim=-1) for x in (mine, mine - other.reshape(mine.shape)))
        if not (errors <= _TOLERANCE * sizes.max()).all():
            return False
    return True


def _loop(step: _Step, call: Call) -> timing.Loop:
    device = call.draw.device
    copies = timing.copies_needed(device, 2 * (call["q"].nbytes + call["k"].nbytes))
    calls = [call, *(another(call) for _ in range(copies - 1))]
    return timing.loop(device, [functools.partial(step, each) for each in calls])


def _race(row: Row, device: torch.device, ours: timing.Loop, peers: Mapping[str, timing.Loop]) -> None:
    row.seconds, *times = timing.race(device, [ours, *peers.values()])
    row.peers = dict(zip(peers, times, strict=True))


def _against_torch(row: Row, call: Call) -> None:
    upstream = call.draw.normal(*call["q"].shape)
    step = functools.partial(_with_backward, Call.invoke, upstream)
    ours = step(call)

    def prepare(peer: _Step) -> timing.Loop | None:
        return _loop(peer, call) if _close(ours, peer(call)) else None

    peers = dict(confirmed(row, _torch_peers(upstream).items(), prepare))
    _race(row, call.draw.device, _loop(step, call), peers)


def _against_unshared(row: Row, call: Call, backward: bool) -> None:
    """The peer has one request for each continuation, which repeats the prompt's queries and keys."""
    prompt, end = call["cu_seqlens_q"][1:3].tolist()
    samples, length = len(call["cu_seqlens_q"]) - 2, end - prompt

    def repeated(x: Tensor) -> Tensor:
        return torch.cat([part for own in x[prompt:].split(length) for part in (x[:prompt], own)])

    offsets = end * torch.arange(samples + 1, device=call.draw.device, dtype=torch.int32)
    unshared = call.map(repeated, ("q", "k", "v")).replace(
        cu_seqlens_q=offsets, cu_seqlens_k=offsets, cu_prompts=None, max_seqlen_q=end
    )
    if fault := difference([repeated(*call.invoke())], unshared.invoke()):
        raise TruewarpError(f"sharing the prompt changed the result: {fault}")

    def timed(each: Call) -> timing.Loop:
        if not backward:
            return _loop(Call.invoke, each)
        return _loop(functools.partial(_with_backward, Call.invoke, each.draw.normal(*each["q"].shape)), each)

    _race(row, call.draw.device, timed(call), {UNSHARED: timed(unshared)})


def measure(workload: Workload, device: torch.device, ceilings: Ceilings) -> Row:
    row, backward = Row(ATTENTION_TRAINING, workload.shape), BACKWARD in workload.shape
    with timing.measuring(device), warnings.catch_warnings(action="ignore"):
        call = workload.call(device)
        if "cu_prompts" in call.arguments:
            _against_unshared(row, call, backward)
        else:
            _against_torch(row, call)
    work = matrix_flops(workload) * (_WORK_WITH_BACKWARD if backward else 1)
    row.ceiling_share = work / ceilings.matmul_flops / row.seconds
    return row
