from typing import Any

import torch

from truewarp.ops.logprobs import token_logprobs
from truewarp.ops.verification.invariance import SCHEDULES, in_any_layout
from truewarp.ops.verification.suite import BF16, Arguments, Call, Case, Comparisons, Draw, Suite


def _make(
    draw: Draw,
    rows: int,
    vocabulary: int,
    temperatures: bool = False,
    masked: int = 0,
    shift: float = 0.0,
    stray: int = 0,
    **options: Any,
) -> Arguments:
    logits = draw.normal(rows, vocabulary, scale=3.0).add_(shift)
    logits[:, :masked] = -torch.inf
    if temperatures:
        options["temperature"] = draw.choice([0.0, 0.6, 1.0, 1.7], rows)
    return {"logits": logits, "tokens": draw.integers(-stray, vocabulary + stray, rows), **options}


def _with_or_without_entropy(call: Call) -> Comparisons:
    yield "no entropy", call(return_entropy=False), call(return_entropy=True)[:1]


def _number_or_tensor(call: Call) -> Comparisons:
    temperatures = torch.full_like(call["tokens"], call["temperature"], dtype=torch.float32)
    yield "a temperature for each row", call(temperature=temperatures), call()


_ALL: dict[str, Any] = {"temperatures": True, "return_entropy": True}
_LARGE: dict[str, Any] = {"small": False, **_ALL}
_CASES = [
    Case("whole vectors", in_any_layout, typical=True, rows=67, vocabulary=1024),
    Case("entropy", in_any_layout, _with_or_without_entropy, typical=True, rows=67, vocabulary=1001, **_ALL),
    Case("one temperature", _number_or_tensor, rows=67, vocabulary=1001, temperature=0.7),
    Case("tiny vocabulary", rows=301, vocabulary=3, **_ALL),
    Case("large logits", rows=67, vocabulary=1001, shift=200.0, return_entropy=True),
    Case("masked segments", in_any_layout, rows=67, vocabulary=20_011, masked=17_000, **_ALL),
    Case("few rows in one block each", rows=61, vocabulary=8192, **_ALL),
    Case("few rows in a cluster each", in_any_layout, rows=61, vocabulary=8193, stray=900, **_ALL),
    Case("tokens outside the vocabulary", rows=131, vocabulary=301, stray=60),
    Case("many rows", *SCHEDULES, rows=4099, vocabulary=503, **_LARGE),
    Case("large vocabulary", *SCHEDULES, _with_or_without_entropy, rows=33, vocabulary=151_936, **_LARGE),
    Case("many long rows", *SCHEDULES, dtypes=(), gpu_dtypes=BF16, rows=1100, vocabulary=50_257, **_LARGE),
]
SUITES = [Suite(token_logprobs, _make, _CASES, per_row=("logits", "tokens", "temperature"))]
