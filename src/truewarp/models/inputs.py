"""Checks on the token lists and settings that both the model and the engine accept."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from truewarp.errors import InputError
from truewarp.models.config import DecoderConfig
from truewarp.ops.kv_cache.formats import CODES, head_size_unit

# Far outside this range, dividing fp32 logits by the temperature overflows or leaves nothing of them.
_COLDEST, _HOTTEST = 1e-6, 1e6


def is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def is_list(value: object) -> bool:
    """Tell whether `value` is a sequence of items, which text is not."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def check_temperature(value: Any) -> float:
    if not is_number(value) or not (value == 0 or _COLDEST <= value <= _HOTTEST):
        raise InputError(f"temperature must be 0 (greedy) or from {_COLDEST} to {_HOTTEST:g}, not {value!r}")
    return float(value)


def token_list(tokens: Any, config: DecoderConfig, name: str) -> list[int]:
    """Return a list, array or tensor of ids as a new list that the model can read. Errors use `name`."""
    if hasattr(tokens, "tolist"):
        tokens = tokens.tolist()
    if not is_list(tokens):
        raise InputError(f"{name} must be a list of token ids, not {type(tokens).__name__}")
    if not tokens:
        raise InputError(f"{name} is empty")
    if len(tokens) > config.context_length:
        raise InputError(
            f"{name} has {len(tokens)} tokens, and the model's context holds {config.context_length}"
        )
    # The usual case, without a loop in Python: a GPU idles while a batch's prompts are checked.
    if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) < config.vocab_size:
        return list(tokens)
    for position, token in enumerate(tokens):
        if not is_integer(token) or not 0 <= token < config.vocab_size:
            raise InputError(
                f"{name} has {token!r:.40} at position {position}, "
                f"but token ids are integers from 0 to {config.vocab_size - 1}"
            )
    return [int(token) for token in tokens]


def check_kv_dtype(kv_dtype: object, config: DecoderConfig) -> None:
    if kv_dtype is None:
        return
    if not isinstance(kv_dtype, str) or kv_dtype not in CODES:
        raise InputError(f"kv_dtype must be None or one of {', '.join(CODES)}, not {kv_dtype!r}")
    if config.head_dim % (unit := head_size_unit(kv_dtype)):
        raise InputError(
            f"kv_dtype {kv_dtype} needs a head size that is a multiple of {unit}, not {config.head_dim}"
        )
