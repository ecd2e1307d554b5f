"""One operator's row: our kernel and each peer, checked against each other and then timed."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from truewarp.bench import timing
from truewarp.bench.peers import peers_of
from truewarp.bench.peers.from_torch import Peer
from truewarp.bench.results import Ceilings, Row, explain
from truewarp.bench.workloads import Workload, another, bytes_moved, matrix_flops
from truewarp.errors import TruewarpError
from truewarp.ops.verification.accuracy import plain
from truewarp.ops.verification.suite import Call, Outputs

# Wide enough for a peer that rounds to bf16 after every step. `truewarp verify` is the strict check.
_TOLERANCE = {torch.bfloat16: 2**-5, torch.float32: 1e-4}
# Bounds the fp32 temporaries of a comparison, in elements.
_COMPARED_AT_ONCE = 1 << 24

_P = TypeVar("_P")
_T = TypeVar("_T")


def _close(ours: Outputs, theirs: Outputs) -> bool:
    """Compare each element, relative to its own size and that of its row."""
    for whole, other in zip(ours, theirs, strict=True):
        rows = max(1, _COMPARED_AT_ONCE // whole[0].numel())
        for mine, part in zip(whole.split(rows), other.reshape(whole.shape).split(rows), strict=True):
            wide = part.float()
            allowed = _TOLERANCE[mine.dtype] * (wide.abs() + wide.square().mean(-1, keepdim=True).sqrt())
            if not (((mine - wide).abs() <= allowed) | (mine.isnan() & wide.isnan())).all():
                return False
    return True


def _both_drawable(call: Call, ours: Outputs, theirs: Outputs) -> bool:
    """Samplers have different noise, so all that they share is the set that the filters leave."""
    logits, probs = call["logits"], plain(call.replace(return_probs=True))[1]
    # A peer's fp32 sum can put top-p's edge a few tokens further out.
    lowest = logits.where(probs > 0, torch.inf).amin(1, keepdim=True) - 0.05
    tokens = torch.stack([ours[0], theirs[0].flatten().long()], 1)
    if not ((tokens >= 0) & (tokens < logits.shape[1])).all():
        return False
    return bool((logits.gather(1, tokens) >= lowest).all())


def _as_outputs(returned: Any) -> Outputs:
    return (returned,) if isinstance(returned, Tensor) else tuple(returned)


def confirmed(
    row: Row, peers: Iterable[tuple[str, _P]], prepare: Callable[[_P], _T | None]
) -> list[tuple[str, _T]]:
    """Return each peer as prepared. `prepare` gives None for one whose result is not ours.

    A peer that fails is noted in the row. Agreeing with none of those that ran is our failure.
    """
    found = []
    for name, peer in peers:
        try:
            if (prepared := prepare(peer)) is None:
                row.absent_peers[name] = "its result differs from ours"
            else:
                found.append((name, prepared))
        except Exception as error:
            row.absent_peers[name] = explain(error)
    if not found:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in row.absent_peers.items())
        raise TruewarpError(f"no peer confirms the result ({reasons})")
    return found


def _contenders(
    row: Row, calls: Sequence[Call], ours: Outputs, prepare: Callable[[Sequence[timing.Run]], _T]
) -> list[tuple[str, _T]]:
    """Prepare our function, under no name, and then each peer that agrees with it."""
    first = calls[0]
    agree = functools.partial(_both_drawable, first) if first.suite.name == "sample" else _close
    # Peers are checked on the first call, whose caches must not hold our result already.
    own = [functools.partial(first.suite.function, **call.arguments) for call in (first.fresh(), *calls[1:])]

    def prepare_peer(peer: Peer) -> _T | None:
        runs = [peer(call) for call in calls]
        return prepare(runs) if agree(ours, _as_outputs(runs[0]())) else None

    return [("", prepare(own)), *confirmed(row, peers_of(first), prepare_peer)]


def _record(row: Row, names: Sequence[str], times: Sequence[float]) -> None:
    """A peer that can be called in several ways is credited with its fastest."""
    row.seconds = times[0]
    for name, seconds in zip(names[1:], times[1:], strict=True):
        row.peers[name] = min(seconds, row.peers.get(name, math.inf))


def measure(workload: Workload, device: torch.device, ceilings: Ceilings) -> Row:
    row = Row(workload.operator, workload.shape)
    with timing.measuring(device), warnings.catch_warnings(action="ignore"):
        call = workload.call(device)
        ours = call()
        moved = bytes_moved(call, ours)
        calls = [call, *(another(call) for _ in range(timing.copies_needed(device, moved) - 1))]
        prepare = functools.partial(timing.loop, device)
        names, loops = zip(*_contenders(row, calls, ours, prepare), strict=True)
        _record(row, names, timing.race(device, loops))
    floor = max(moved / ceilings.copy_bytes_per_second, matrix_flops(workload) / ceilings.matmul_flops)
    row.ceiling_share = floor / row.seconds
    return row


def measure_host_time(workload: Workload, device: torch.device) -> Row:
    row = Row("host_time", workload.name)
    with timing.measuring(device), warnings.catch_warnings(action="ignore"):
        call = workload.call(device)
        names, runs = zip(*_contenders(row, [call], call(), lambda runs: runs[0]), strict=True)
        # What is timed here is torch's Python and dispatcher, and not its library of kernels.
        names = tuple("torch" if name == "cuBLAS" else name for name in names)
        _record(row, names, timing.race_on_host(device, runs))
    return row
