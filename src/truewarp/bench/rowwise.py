"""Rows of `merge_attention`, `causal_conv1d`, `gated_rms_norm` and `modulate`."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from truewarp.bench import timing
from truewarp.bench.operators import confirmed
from truewarp.bench.results import Ceilings, Row
from truewarp.bench.workloads import Workload, another
from truewarp.ops.verification.suite import Call, Outputs

PEER = "torch"
# The peer takes up to a dozen launches a call, so more would take seconds to capture. The smallest rows stay
# in the cache, where a model's previous kernel would have left them.
_MOST_COPIES = 32

_QWEN3_HEADS = {"heads": 32, "dim": 128}
_LATENT_HEADS = {"heads": 128, "dim": 512}
_QWEN3_NEXT_FILTER = {"channels": 8192, "bias": False}


def large() -> list[Workload]:
    """Return the rows that are judged against copy bandwidth."""
    ragged = [1 + 197 * request % 511 for request in range(64)]
    return [
        Workload("merge_attention", "Qwen3-8B, 2 parts, 16384 tokens", {"rows": 16384, **_QWEN3_HEADS}),
        Workload(
            "merge_attention", "Qwen3-8B, 8 parts, 4096 tokens", {"rows": 4096, "stack": 8, **_QWEN3_HEADS}
        ),
        Workload("merge_attention", "DeepSeek-V3, 2 parts, 1024 tokens", {"rows": 1024, **_LATENT_HEADS}),
        Workload("causal_conv1d", "Qwen3-Next, prefill 1x16384", {"lengths": [16384], **_QWEN3_NEXT_FILTER}),
        Workload(
            "causal_conv1d", "Qwen3-Next, prefill of 64 ragged", {"lengths": ragged, **_QWEN3_NEXT_FILTER}
        ),
        Workload("gated_rms_norm", "Qwen3-Next, 16384 tokens", {"rows": 16384, **_QWEN3_HEADS}),
        Workload("modulate", "3072 by token, 16384 tokens", {"rows": 16384, "width": 3072}),
        Workload("modulate", "1152 by sample, 64x1024 tokens", {"samples": 64, "rows": 1024, "width": 1152}),
        Workload("modulate", "3072 by sample, 4x4096 tokens", {"samples": 4, "rows": 4096, "width": 3072}),
        Workload("modulate", "5120 by sample, 1x32760 tokens", {"samples": 1, "rows": 32760, "width": 5120}),
    ]


def workloads() -> list[Workload]:
    found = large()
    for batch in (1, 16, 256):
        decode = f"decode at batch {batch}"
        found += [
            Workload("merge_attention", f"Qwen3-8B, 2 parts, {decode}", {"rows": batch, **_QWEN3_HEADS}),
            Workload(
                "causal_conv1d", f"Qwen3-Next, {decode}", {"lengths": [1] * batch, **_QWEN3_NEXT_FILTER}
            ),
            Workload("gated_rms_norm", f"Qwen3-Next, {decode}", {"rows": batch, **_QWEN3_HEADS}),
            Workload(
                "modulate", f"3072 by sample, 1x{batch} tokens", {"samples": 1, "rows": batch, "width": 3072}
            ),
        ]
    return sorted(found, key=lambda each: each.operator)


def _merge(call: Call) -> timing.Run:
    parts, lses = call["parts"], call["lses"]

    def pair() -> Outputs:
        share = (lses[1] - lses[0]).sigmoid_().to(parts[0].dtype)
        return torch.lerp(parts[0], parts[1], share[..., None]), torch.logaddexp(*lses)

    def stack() -> Outputs:
        return (parts * lses.softmax(0).to(parts.dtype)[..., None]).sum(0), lses.logsumexp(0)

    return stack if isinstance(parts, Tensor) else pair


def _convolve(call: Call) -> timing.Run:
    x, weight, states, slots = call["x"], call["weight"], call["states"].clone(), call["slots"].long()
    lengths, past = call["cu_seqlens"].diff().tolist(), states.shape[1]
    taps = weight.T.contiguous()

    def decode() -> Outputs:
        inputs = torch.cat([states[slots], x[:, None]], 1)
        states[slots] = inputs[:, 1:]
        return functional.silu((inputs * taps).sum(1)), states

    # Each request's state is put before its tokens, so that one pass for each tap serves them all.
    requests = torch.arange(len(lengths), device=x.device)
    rows = torch.arange(len(x), device=x.device) + past * requests.repeat_interleave(
        call["cu_seqlens"].diff()
    )
    latest = (call["cu_seqlens"][1:] + past * requests)[:, None] + torch.arange(past, device=x.device)

    def prefill() -> Outputs:
        inputs = torch.cat(
            [piece for pair in zip(states[slots], x.split(lengths), strict=True) for piece in pair]
        )
        states[slots] = inputs[latest]
        sums = inputs[past:] * taps[past]
        for tap in range(past):
            sums.addcmul_(inputs[tap : tap - past], taps[tap])
        return functional.silu(sums[rows] if len(lengths) > 1 else sums, inplace=True), states

    return decode if max(lengths) == 1 else prefill


def _gated_norm(call: Call) -> timing.Run:
    x, gate, weight = call["x"], call["gate"], call["weight"]
    return lambda: (functional.rms_norm(x, x.shape[-1:], weight, call["eps"]).mul_(functional.silu(gate)),)


def _modulate(call: Call) -> timing.Run:
    x = call["x"]

    def run() -> Outputs:
        normed = functional.rms_norm(x, x.shape[-1:], None, call["eps"])
        return (
            torch.addcmul(x, call["gate"].sigmoid(), torch.addcmul(call["shift"], normed, 1 + call["scale"])),
        )

    return run


_PEERS: dict[str, Callable[[Call], timing.Run]] = {
    "merge_attention": _merge,
    "causal_conv1d": _convolve,
    "gated_rms_norm": _gated_norm,
    "modulate": _modulate,
}


def _agree(ours: Outputs, theirs: Outputs) -> bool:
    """The peers round after every step. Unused slots hold NaN in both."""

    def size(tensor: Tensor) -> Tensor:
        return tensor.nan_to_num().flatten(1).norm(dim=1, dtype=torch.float32)

    return all(
        torch.equal(mine.isnan(), other.isnan()) and bool((size(mine - other) <= 2**-6 * size(mine)).all())
        for mine, other in zip(ours, theirs, strict=True)
    )


def _bytes_moved(call: Call, outputs: Outputs) -> int:
    """Only the slots in use count, once read and once written."""
    moved = sum(tensor.nbytes for tensor in (*call.tensors(), *outputs))
    if "states" in call.arguments:
        moved -= 2 * call["states"][len(call["slots"]) :].nbytes
    return moved


def measure(workload: Workload, device: torch.device, ceilings: Ceilings) -> Row:
    row = Row(workload.operator, workload.shape)
    with timing.measuring(device):
        call = workload.call(device)
        ours = call()
        moved = _bytes_moved(call, ours)
        copies = min(timing.copies_needed(device, moved), _MOST_COPIES)
        calls = [call, *(another(call) for _ in range(copies - 1))]
        peers = [_PEERS[workload.operator](each) for each in calls]
        confirmed(row, [(PEER, peers[0])], lambda run: run if _agree(ours, run()) else None)
        own = [functools.partial(call.suite.function, **each.arguments) for each in calls]
        row.seconds, row.peers[PEER] = timing.race(
            device, [timing.loop(device, runs) for runs in (own, peers)]
        )
    row.ceiling_share = moved / ceilings.copy_bytes_per_second / row.seconds
    return row
