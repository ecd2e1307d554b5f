from typing import Any

import torch

from truewarp.ops.checks import MAX_VOCABULARY
from truewarp.ops.sampling import sample
from truewarp.ops.verification.accuracy import exact
from truewarp.ops.verification.invariance import SCHEDULES, in_any_layout
from truewarp.ops.verification.suite import BF16, FP32, Arguments, Call, Case, Comparisons, Draw, Suite

_MIXES: dict[str, list[float]] = {
    "temperature": [0.0, 0.6, 1.0, 1.0, 1.7],
    "top_k": [0, 0, 0, 1, 5, 50, 300, 5000],
    "top_p": [1.0, 1.0, 0.31, 0.9, 0.97],
    "min_p": [0.0, 0.0, 0.0, 0.002, 0.1],
}


def _make(
    draw: Draw,
    rows: int,
    vocabulary: int,
    scale: float = 2.0,
    mixed: bool = False,
    ties: bool = False,
    holes: bool = False,
    best_last: bool = False,
    **options: Any,
) -> Arguments:
    logits = draw.normal(rows, vocabulary, scale=scale)
    if ties:
        logits.round_()  # This leaves both 0 and -0.
    if best_last:
        logits = logits.sort().values
    if holes:
        kinds = draw.integers(0, 4, rows, vocabulary)
        logits.masked_fill_(kinds == 0, -torch.inf).masked_fill_(kinds == 1, torch.nan)
        logits[0], logits[1], logits[2, 5::100] = -torch.inf, torch.nan, torch.inf
    if mixed:
        options = {name: draw.choice(values, rows) for name, values in _MIXES.items()} | options
    seeds, positions = draw.integers(-(2**62), 2**62, rows), draw.integers(0, 2**40, rows)
    return {"logits": logits, "seeds": seeds, "positions": positions, **options}


def _with_or_without_probs(call: Call) -> Comparisons:
    yield "no probabilities", call(return_probs=False), call(return_probs=True)[:1]


def _nothing_filtered_remains(call: Call) -> Comparisons:
    """A token wrongly kept can be too unlikely to count as an error."""
    filtered = exact(call)[1] == 0
    left = call()[1][filtered]
    yield "filtered tokens", (left,), (torch.zeros_like(left),)


def _number_or_tensor(call: Call) -> Comparisons:
    numbers = {name: call[name] for name in _MIXES if isinstance(call.arguments.get(name), int | float)}
    rows, device = call["seeds"].shape, call.draw.device
    tensors = {name: torch.full(rows, number, device=device) for name, number in numbers.items()}
    yield "settings for each row", call(**tensors), call()


def _on_any_schedule(call: Call) -> Comparisons:
    """A token hides most changes in arithmetic, and the probabilities show them."""
    yield from _with_or_without_probs(call)
    for invariance in SCHEDULES:
        yield from invariance(call)
        yield from invariance(call.replace(return_probs=True))


def _small(name: str, *more: Any, rows: int = 67, vocabulary: int = 1001, **parameters: Any) -> Case:
    checks = (_with_or_without_probs, _nothing_filtered_remains, _number_or_tensor, *more)
    return Case(name, *checks, rows=rows, vocabulary=vocabulary, return_probs=True, **parameters)


def _top_p_alone(name: str, *more: Any, rows: int = 19, vocabulary: int = 5003, **parameters: Any) -> Case:
    """A GPU then draws from estimates, unless it must also return probabilities, which take the exact cut."""
    return Case(
        f"top-p alone {name}", _with_or_without_probs, *more, rows=rows, vocabulary=vocabulary, **parameters
    )


# These compare only tokens with float64. Among so many, some token lies within rounding of top-p's
# edge, where either answer is right.
_LARGE: dict[str, Any] = {"small": False, "mixed": True, "dtypes": BF16 + FP32}
_GPU_ONLY: dict[str, Any] = {"small": False, "dtypes": (), "gpu_dtypes": BF16 + FP32}
_CASES = [
    Case("tokens alone", typical=True, rows=37, vocabulary=1024, top_k=50, top_p=0.9),
    _small("no filter"),
    _small("greedy", temperature=0.0, ties=True),
    _small("temperature", temperature=0.7),
    _small("top-k", top_k=40),
    _small("top-p", top_p=0.9),
    _small("min-p", min_p=0.05),
    _small("mixed", in_any_layout, typical=True, mixed=True),
    _small("mixed with ties", in_any_layout, mixed=True, ties=True),
    _small("all equal", mixed=True, scale=0.0),
    _small("infinities and NaNs", mixed=True, holes=True),
    _small("tiny vocabulary", mixed=True, rows=301, vocabulary=3),
    _small("top-k of many", rows=17, vocabulary=20_011, top_k=3000, ties=True),
    _small("top-k with a sure floor", rows=17, vocabulary=20_011, top_k=59, top_p=0.9),
    _small("top-k with a guessed floor", rows=17, vocabulary=20_011, top_k=60, top_p=0.9),
    _small("top-k that fills the shortlist", rows=17, vocabulary=1001, top_k=512, scale=0.0),
    _small("top-k past the shortlist", rows=17, vocabulary=1001, top_k=513, scale=0.0),
    _small("best tokens together", rows=17, vocabulary=20_011, mixed=True, best_last=True),
    _small("too cold to estimate", temperature=1e-30, top_p=0.9, ties=True),
    _small("too hot to estimate", temperature=1e30, top_p=0.9),
    _top_p_alone("peaked", in_any_layout, scale=8.0, top_p=0.9),
    _top_p_alone("with min-p and ties", top_p=0.5, min_p=0.01, ties=True),
    _top_p_alone("with infinities and NaNs", top_p=0.7, holes=True),
    _top_p_alone("at the edge", vocabulary=4, scale=0.0, top_p=0.5),
    _top_p_alone("in many draws", rows=67, vocabulary=20_011, scale=0.0, top_p=1e-4),
    _top_p_alone("in stages", rows=140, vocabulary=40_009, scale=1.0, top_p=0.8, dtypes=(), gpu_dtypes=FP32),
    _top_p_alone("flat", *SCHEDULES, rows=300, vocabulary=151_936, scale=1.0, top_p=0.9, **_GPU_ONLY),
    Case("many rows", _on_any_schedule, rows=2100, vocabulary=203, **_LARGE),
    Case("large vocabulary", _on_any_schedule, rows=9, vocabulary=151_936, **_LARGE),
    Case("flat", _with_or_without_probs, small=False, rows=5, vocabulary=50_257, scale=0.01, top_p=0.9),
    Case("many long rows", _on_any_schedule, rows=300, vocabulary=50_257, mixed=True, **_GPU_ONLY),
    Case("largest vocabulary", _on_any_schedule, rows=7, vocabulary=MAX_VOCABULARY, mixed=True, **_GPU_ONLY),
]
SUITES = [
    Suite(sample, _make, _CASES, per_row=("logits", "seeds", "positions", *_MIXES), differentiable=False)
]
