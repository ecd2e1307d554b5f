"""The ways of running a transformers model that are compared."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from truewarp.errors import InputError, TruewarpError
from truewarp.models.files import summary
from truewarp.training.drift.layouts import Grid

# What the cache is called, which depends on the architecture and on the version of transformers.
_CACHES = ("cache", "past_key_values", "cache_params", "state")


def forward(model: Any, rows: Sequence[Sequence[int]], pad_left: bool = True) -> Any:
    """Run rows of tokens as one padded batch, without a cache."""
    grid = Grid(tuple(map(len, rows)), pad_left)
    padding = getattr(model.config.get_text_config(), "pad_token_id", None)
    if not isinstance(padding, int) or not 0 <= padding < vocabulary_size(model):
        padding = 0
    tokens = torch.full((len(rows), grid.sizes["columns"]), padding)
    mask = torch.zeros_like(tokens)
    for index, row in enumerate(rows):
        start = grid.start("columns", index)
        tokens[index, start : start + len(row)] = torch.tensor(row)
        mask[index, start : start + len(row)] = 1
    # Without positions, most models would count a row's padding among them.
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return _call(model, tokens, positions, attention_mask=mask.to(model.device), use_cache=False)


class Decoding:
    """One sequence that is fed to a model piece by piece, through the model's own cache."""

    def __init__(self, model: Any) -> None:
        self._model, self._length = model, 0
        self._cache: dict[str, Any] = {}

    def feed(self, tokens: Sequence[int]) -> Any:
        if self._length and not self._cache:
            raise InputError(
                f"{type(self._model).__name__} returns no cache, so it has no decode to compare; "
                "ask for 0 decoded tokens"
            )
        positions = torch.arange(self._length, self._length + len(tokens))
        # No mask: nothing is padded, and architectures disagree on whether one covers the cached tokens.
        output = _call(self._model, torch.tensor([tokens]), positions[None], use_cache=True, **self._cache)
        self._cache = {name: value for name, value in output.items() if name in _CACHES}
        self._length += len(tokens)
        return output


def continue_greedily(model: Any, prompt: list[int], count: int, advance: Callable[[], None]) -> list[int]:
    """Return the prompt and its `count` likeliest next tokens. An end token does not stop them."""
    decoding, tokens, new = Decoding(model), list(prompt), prompt
    for _ in range(count):
        new = [int(decoding.feed(new).logits[0, -1, : vocabulary_size(model)].argmax())]
        tokens += new
        advance()
    return tokens


def vocabulary_size(model: Any) -> int:
    return model.config.get_text_config().vocab_size


def _call(model: Any, tokens: torch.Tensor, positions: torch.Tensor, **options: Any) -> Any:
    unwrapped = model.get_base_model() if hasattr(model, "get_base_model") else model  # peft wraps models
    if "position_ids" in inspect.signature(type(unwrapped).forward).parameters:
        options["position_ids"] = positions.to(model.device)
    try:
        with torch.no_grad():
            return model(input_ids=tokens.to(model.device), **options)
    except TruewarpError:
        raise
    except torch.OutOfMemoryError:
        raise InputError(
            f"a batch of {len(tokens)} by {tokens.shape[1]} tokens does not fit in the memory of "
            f"{model.device}; use fewer or shorter prompts"
        ) from None
    except Exception as error:  # Hundreds of architectures raise what they like.
        raise InputError(
            f"{type(model).__name__} failed on a batch of {len(tokens)} by {tokens.shape[1]} tokens: "
            f"{type(error).__name__}: {summary(error)}"
        ) from error
