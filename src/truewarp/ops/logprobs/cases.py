from typing import Any

import torch
from torch import Tensor

from truewarp.ops.gemm import linear
from truewarp.ops.logprobs import linear_logprobs, reference, token_logprobs
from truewarp.ops.verification.invariance import SCHEDULES, in_any_layout
from truewarp.ops.verification.suite import BF16, FP16, Arguments, Call, Case, Comparisons, Draw, Suite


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


def _make_linear(
    draw: Draw, rows: int, vocabulary: int, k: int, temperatures: bool = False, stray: int = 0, **options: Any
) -> Arguments:
    if temperatures:
        options["temperature"] = draw.choice([0.0, 0.6, 1.0, 1.7], rows)
    return {
        "hidden": draw.normal(rows, k),
        "weight": draw.normal(vocabulary, k, scale=3 * k**-0.5),
        "tokens": draw.integers(-stray, vocabulary + stray, rows),
        **options,
    }


def _plain_linear(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    temperature: Tensor | float = 1.0,
    return_entropy: bool = False,
) -> Any:
    if hidden.is_cuda and hidden.dtype != torch.float32:
        # The reference would widen the inputs and leave the tensor cores, which sum less exactly.
        logits = torch.mm(hidden, weight.T, out_dtype=torch.float32)
    else:
        logits = hidden.float() @ weight.float().T
    return reference.token_logprobs(logits, tokens, temperature)[: 1 + return_entropy]


def _as_its_parts(call: Call) -> Comparisons:
    def parts(hidden: Tensor, weight: Tensor, **rest: Any) -> Any:
        return token_logprobs(linear(hidden, weight, out_dtype=torch.float32), **rest)

    yield "linear and then token_logprobs", call(), call.invoke(parts)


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

_ON_GPU: dict[str, Any] = {"dtypes": (), "gpu_dtypes": BF16, **_LARGE}
_ON_CPU: dict[str, Any] = {"dtypes": BF16, "gpu_dtypes": (), **_LARGE}
_IN_PARTS = (_as_its_parts, _with_or_without_entropy)
# Hopper's fused backward takes a K that is a multiple of 64, with an even vocabulary.
_LINEAR_CASES = [
    Case("whole tiles", _as_its_parts, in_any_layout, typical=True, rows=67, vocabulary=512, k=64),
    Case("entropy", *_IN_PARTS, typical=True, rows=67, vocabulary=1001, k=40, **_ALL),
    Case("one temperature", _number_or_tensor, rows=5, vocabulary=1000, k=128, temperature=0.7),
    Case("tokens outside the vocabulary", _as_its_parts, rows=301, vocabulary=302, k=64, stray=60, **_ALL),
    Case(
        "a narrow last tile", _as_its_parts, gpu_dtypes=BF16 + FP16, rows=131, vocabulary=8456, k=64, **_ALL
    ),
    Case("many rows", *SCHEDULES, gpu_dtypes=BF16, rows=4099, vocabulary=504, k=64, **_LARGE),
    Case("several chunks on the CPU", _as_its_parts, rows=1030, vocabulary=16_411, k=16, **_ON_CPU),
    Case("several chunks on a GPU", _as_its_parts, rows=8200, vocabulary=20_008, k=256, stray=900, **_ON_GPU),
    Case("large vocabulary", *SCHEDULES, *_IN_PARTS, rows=1100, vocabulary=151_936, k=1024, **_ON_GPU),
]
SUITES = [
    Suite(token_logprobs, _make, _CASES, per_row=("logits", "tokens", "temperature")),
    Suite(
        linear_logprobs,
        _make_linear,
        _LINEAR_CASES,
        per_row=("hidden", "tokens", "temperature"),
        plain=_plain_linear,
    ),
]
