"""Running each prompt alone, again, in a batch and through the cache."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from truewarp.errors import InputError
from truewarp.models.inputs import is_integer, is_list, token_list
from truewarp.training.drift.differences import Comparison, Tally
from truewarp.training.drift.forwards import Decoding, continue_greedily, forward, vocabulary_size
from truewarp.training.drift.layouts import Grid
from truewarp.training.drift.recording import Recorder, Recording

MAX_ROWS, MAX_INSPECTED, MAX_LENGTH, MAX_BATCH_TOKENS = 256, 16, 1024, 16384
MAX_RECORDED_BYTES = 8 * 2**30

# Told of each finished forward, with the name of the stage that it belongs to.
Progress = Callable[[str], None]


@dataclass
class Batch:
    """Every token that the comparisons run."""

    rows: list[list[int]]
    # The first `inspected` rows are compared. The last `decoded` tokens of each are fed one at a time.
    inspected: int
    decoded: int
    padding: str


@dataclass
class Drift:
    batch: Batch
    # By name: "rerun", "batch" and, if any tokens were decoded, "decode".
    comparisons: dict[str, Comparison]
    # Modules that ran, but whose outputs have no entry for each token.
    unaligned_modules: list[str]

    @property
    def found(self) -> bool:
        return any(comparison.first for comparison in self.comparisons.values())


def find_drift(
    model: Any,
    prompts: Sequence[Sequence[int]],
    *,
    max_tokens: int = 16,
    batch_size: int = 8,
    inspect: int = 4,
    padding: str = "left",
    progress: Progress = lambda stage: None,
) -> Drift:
    """Compare the bits of every module of a transformers causal model between ways of running it.

    The first `inspect` of the token lists are continued greedily by `max_tokens`. Each then runs alone, and
    that is compared with a rerun, with its row in a batch, and with decoding the continuation. The batch
    holds all the prompts, and seeded random rows up to `batch_size`. The model is left as it was.
    """
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        raise InputError(f"the model must be one of transformers', not a {type(model).__name__}")
    if not is_list(prompts):
        raise InputError(f"prompts must be a list of token lists, not {type(prompts).__name__}")
    check_settings(len(prompts), max_tokens, batch_size, inspect, padding)
    rows = [token_list(row, token_limits(model), f"prompt {n}") for n, row in enumerate(prompts, start=1)]
    inspect = min(inspect, len(rows))
    lengths = [len(row) + max_tokens * (index < inspect) for index, row in enumerate(rows)]
    generator, longest = random.Random(0), max(lengths)
    while len(rows) < batch_size:
        lengths.append(generator.randint(1, longest))
        rows.append(generator.choices(range(vocabulary_size(model)), k=lengths[-1]))

    with _evaluating(model):
        recorder = Recorder(model)
        _check_size(model, recorder, lengths, inspect)
        for index in range(inspect):
            rows[index] = continue_greedily(model, rows[index], max_tokens, lambda: progress("generate"))
        return _compare(model, recorder, Batch(rows, inspect, max_tokens, padding), progress)


def repeat_drift(model: Any, batch: Batch, progress: Progress) -> Drift:
    """Run the comparisons on the very tokens of an earlier run, which another machine might not generate."""
    check_settings(len(batch.rows), batch.decoded, len(batch.rows), batch.inspected, batch.padding)
    lengths = [len(token_list(row, token_limits(model), f"row {n}")) for n, row in enumerate(batch.rows, 1)]
    if batch.inspected > len(lengths) or min(lengths[: batch.inspected]) <= batch.decoded:
        raise InputError("the batch has fewer rows or tokens than it says were inspected and decoded")
    with _evaluating(model):
        recorder = Recorder(model)
        _check_size(model, recorder, lengths, batch.inspected)
        return _compare(model, recorder, batch, progress)


def check_settings(prompts: int, max_tokens: Any, batch_size: Any, inspect: Any, padding: Any) -> None:
    for name, value, least, most in (
        ("the number of prompts", prompts, 1, MAX_ROWS),
        ("the number of decoded tokens", max_tokens, 0, MAX_LENGTH - 1),
        ("the batch size", batch_size, 2, MAX_ROWS),
        ("the number of inspected prompts", inspect, 1, MAX_INSPECTED),
    ):
        if not is_integer(value) or not least <= value <= most:
            raise InputError(f"{name} must be from {least} to {most}, not {value!r:.40}")
    if padding not in ("left", "right"):
        raise InputError(f'padding must be "left" or "right", not {padding!r:.40}')


def token_limits(model: Any) -> Any:
    """Return what `token_list` needs to know of a model. Recurrent ones state no context length."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    context = context if isinstance(context, int) and context > 0 else 2**31
    return SimpleNamespace(vocab_size=vocabulary_size(model), context_length=context)


def _check_size(model: Any, recorder: Recorder, lengths: list[int], inspected: int) -> None:
    if recorder.logits not in recorder.layouts:
        raise InputError(f"{type(model).__name__} returns no logits for each token: it is no causal model")
    # Two recordings of one prompt are held at a time.
    recordable = MAX_RECORDED_BYTES // (2 * recorder.bytes_per_token)
    most, reason = min(
        (token_limits(model).context_length, "the model's context holds"),
        (MAX_LENGTH, "a heat map holds"),
        (recordable, f"{MAX_RECORDED_BYTES / 2**30:g} GiB of this model's activations hold"),
    )
    for number, length in enumerate(lengths[:inspected], start=1):
        if length > most:
            raise InputError(f"prompt {number} has {length} tokens with those decoded, and {reason} {most}")
    if len(lengths) * max(lengths) > MAX_BATCH_TOKENS:
        raise InputError(
            f"the batch has {len(lengths)} rows of up to {max(lengths)} tokens, and the limit is "
            f"{MAX_BATCH_TOKENS} tokens with padding; use fewer or shorter rows"
        )


def _compare(model: Any, recorder: Recorder, batch: Batch, progress: Progress) -> Drift:
    def together(rows: list[list[int]], row: int, stage: str) -> Recording:
        recording: Recording = {}
        grid = Grid(tuple(map(len, rows)), batch.padding == "left")
        with recorder.into(recording, grid, row):
            forward(model, rows, grid.pad_left)
        progress(stage)
        return recording

    def decoded(tokens: list[int]) -> Recording:
        recording: Recording = {}
        decoding, start = Decoding(model), 0
        for end in range(len(tokens) - batch.decoded, len(tokens) + 1):
            with recorder.into(recording, Grid((end - start,)), position=start):
                decoding.feed(tokens[start:end])
            start = end
            progress("decode")
        return recording

    tallies = {name: Tally(recorder) for name in ("rerun", "batch", "decode")[: 3 if batch.decoded else 2]}
    for row, tokens in enumerate(batch.rows[: batch.inspected]):
        alone = together([tokens], 0, "alone")
        # NaN has the same bits in every run, and would pass for agreement.
        if alone[recorder.logits][0].isnan().any():
            raise InputError(f"the logits of prompt {row + 1} hold NaN; check the weights and the dtype")
        tallies["rerun"].add(tokens, alone, together([tokens], 0, "rerun"))
        tallies["batch"].add(tokens, alone, together(batch.rows, row, "batch"))
        if batch.decoded:
            tallies["decode"].add(tokens, alone, decoded(tokens))
    return Drift(batch, {name: tally.finish() for name, tally in tallies.items()}, recorder.unaligned)


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Turn dropout off, which would differ in every run."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True
