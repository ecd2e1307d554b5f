"""Compares rollout log-probs with the training forward."""

from collections.abc import Iterator, Sequence

import torch

from truewarp.models.decoder import Decoder
from truewarp.rollout.request import Completion

# Bounds the activations of one forward, however many completions there are.
_TOKENS_PER_FORWARD = 2**15


@torch.no_grad()
def count_mismatches(
    model: Decoder, completions: Sequence[Completion], temperature: float = 1.0, kv_dtype: str | None = None
) -> int:
    """Count the completions' log-probs whose bits differ from those of `model.logprobs`."""
    mismatches = 0
    for group in _groups(completions):
        sequences = [completion.prompt_tokens + completion.tokens for completion in group]
        scored = model.logprobs(sequences, temperature=temperature, kv_dtype=kv_dtype)
        for completion, scores in zip(group, scored, strict=True):
            trained = scores[len(completion.prompt_tokens) - 1 :].cpu()
            sampled = torch.tensor(completion.logprobs, dtype=torch.float32, device="cpu")
            mismatches += int((trained.view(torch.int32) != sampled.view(torch.int32)).sum())
    return mismatches


def _groups(completions: Sequence[Completion]) -> Iterator[list[Completion]]:
    group: list[Completion] = []
    tokens = 0
    for completion in completions:
        length = len(completion.prompt_tokens) + len(completion.tokens)
        if group and tokens + length > _TOKENS_PER_FORWARD:
            yield group
            group, tokens = [], 0
        group.append(completion)
        tokens += length
    yield group
