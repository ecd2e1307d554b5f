"""A whole training step on a GPU: our decoder beside stock transformers, from the same weights and tokens."""

import gc
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from truewarp.bench.results import Row, explain
from truewarp.bench.timing import wall_seconds
from truewarp.bench.workloads import GPU_MODELS, PATCHED_TRAINING, TRAINING_PEER, Batch
from truewarp.errors import TruewarpError
from truewarp.models.adapter import as_decoder
from truewarp.models.decoder import Decoder
from truewarp.models.patching import patch
from truewarp.models.synthetic import as_transformers, random_decoder

_WARM_STEPS, _TIMED_STEPS = 2, 3
# Large enough to move bf16 weights, so that the later losses check the gradients.
_LEARNING_RATE = 1e-4
# The share of the loss's whole fall by which the two sides may differ at any step.
_LOSS_TOLERANCE = 0.05

# Turns a decoder and tokens into the module to train and a function for its loss.
_Side = Callable[[Decoder, Tensor], tuple[nn.Module, Callable[[], Tensor]]]


class _Steps(NamedTuple):
    seconds: float
    peak_bytes: int
    losses: list[float]


def _ours(model: Decoder, tokens: Tensor) -> tuple[nn.Module, Callable[[], Tensor]]:
    sequences = tokens.tolist()
    return model, lambda: -torch.cat(model.logprobs(sequences)).mean()


def _stock(model: Decoder, tokens: Tensor) -> tuple[nn.Module, Callable[[], Tensor]]:
    stock = as_transformers(model).train()
    inputs, targets = (part.contiguous().to(model.device) for part in (tokens[:, :-1], tokens[:, 1:]))
    return stock, lambda: stock(inputs, labels=inputs, shift_labels=targets, use_cache=False).loss


def _patched(model: Decoder, tokens: Tensor) -> tuple[nn.Module, Callable[[], Tensor]]:
    return _ours(as_decoder(patch(as_transformers(model).train())), tokens)


def _patched_with_labels(model: Decoder, tokens: Tensor) -> tuple[nn.Module, Callable[[], Tensor]]:
    stock, compute_loss = _stock(model, tokens)
    return patch(stock), compute_loss


def _train(side: _Side, batch: Batch, device: torch.device) -> _Steps:
    """The peak counts weights, gradients, the optimiser's state and activations."""
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated(device)
    config, generator = GPU_MODELS[batch.model], torch.Generator().manual_seed(0)
    tokens = torch.randint(config.vocab_size, (batch.sequences, batch.length + 1), generator=generator)
    model, compute_loss = side(random_decoder(config, device=device), tokens)
    optimizer = torch.optim.AdamW(model.parameters(), lr=_LEARNING_RATE, fused=True)
    losses = []

    def step() -> None:
        loss = compute_loss()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    for _ in range(_WARM_STEPS):
        step()
    torch.cuda.reset_peak_memory_stats(device)
    seconds = statistics.median(wall_seconds(device, step) for _ in range(_TIMED_STEPS))
    return _Steps(seconds, torch.cuda.max_memory_allocated(device) - before, torch.stack(losses).tolist())


def check_losses(ours: list[float], theirs: list[float]) -> None:
    fall = theirs[0] - theirs[-1]
    if not all(abs(a - b) < _LOSS_TOLERANCE * fall for a, b in zip(ours, theirs, strict=True)):
        raise TruewarpError(f"the losses should fall together, but ours are {ours} and the peer's {theirs}")


def measure(batch: Batch, device: torch.device) -> Row:
    """The sides run one after the other, because both together would not fit on an 80 GB card."""
    with torch.cuda.device(device):
        ours = _train(_ours, batch, device)
        facts = {"tokens": batch.sequences * batch.length, "peak_bytes": ours.peak_bytes}
        row = Row("training", batch.shape, ours.seconds, facts={**facts, "last_loss": ours.losses[-1]})
        for prefix, side in zip(PATCHED_TRAINING, (_patched, _patched_with_labels), strict=True):
            seconds, peak_bytes, losses = _train(side, batch, device)
            check_losses(losses, ours.losses)
            found = {"seconds": seconds, "peak_bytes": peak_bytes, "last_loss": losses[-1]}
            row.facts |= {prefix + name: value for name, value in found.items()}
        try:
            theirs = _train(_stock, batch, device)
        except torch.OutOfMemoryError as error:
            row.absent_peers[TRAINING_PEER] = explain(error)
            return row
    check_losses(ours.losses, theirs.losses)
    row.peers[TRAINING_PEER] = theirs.seconds
    row.facts |= {"peer_peak_bytes": theirs.peak_bytes, "peer_last_loss": theirs.losses[-1]}
    return row
