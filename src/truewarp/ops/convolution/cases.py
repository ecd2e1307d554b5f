import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truewarp.ops.checks import FLOATS
from truewarp.ops.convolution import causal_conv1d
from truewarp.ops.verification.invariance import in_any_layout
from truewarp.ops.verification.suite import Arguments, Call, Case, Comparisons, Draw, Suite

# A request, and the rows of its tokens that one call brings.
Piece = tuple[int, range]


def _offsets(lengths: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def _from_zeros(
    draw: Draw, lengths: Sequence[int], channels: int, width: int = 4, bias: bool = True, padding: int = 0
) -> Arguments:
    """The last `padding` tokens belong to no request, and hold NaN."""
    return {
        "x": torch.cat([draw.normal(sum(lengths), channels, scale=2.0), draw.poison(padding, channels)]),
        "weight": draw.normal(channels, width, scale=0.5),
        "states": None,
        "slots": None,
        "cu_seqlens": _offsets(lengths, draw.device),
        "bias": draw.normal(channels) if bias else None,
    }


def _from_states(draw: Draw, lengths: Sequence[int], skipped: Sequence[int] = (), **sizes: Any) -> Arguments:
    """Slots that no request has hold NaN."""
    arguments = _from_zeros(draw, lengths, **sizes)
    channels, width = arguments["weight"].shape
    states = draw.poison(len(lengths) + 2, width - 1, channels)
    slots = draw.permutation(len(states))[: len(lengths)].int()
    states[slots] = draw.normal(len(lengths), width - 1, channels, scale=2.0)
    slots[list(skipped)] = -1
    return arguments | {"states": states, "slots": slots}


def _in_turns(call: Call, turns: Sequence[Sequence[Piece]]) -> tuple[Tensor, Tensor]:
    call, out = call.fresh(), torch.zeros_like(call["x"])
    for turn in turns:
        rows = torch.tensor([row for _, piece in turn for row in piece], dtype=torch.long, device=out.device)
        out[rows] = call.replace(
            x=call["x"][rows],
            slots=call["slots"][[request for request, _ in turn]],
            cu_seqlens=_offsets([len(piece) for _, piece in turn], out.device),
        ).invoke()[0]
    return out, call["states"]


def in_any_calls(call: Call) -> Comparisons:
    """Pieces of one token are decode. A request that has ended stays in the batch, empty."""
    whole = call()
    requests = list(enumerate(itertools.starmap(range, itertools.pairwise(call["cu_seqlens"].tolist()))))
    yield "the requests reversed", _in_turns(call, [requests[::-1]]), whole
    yield "each request alone", _in_turns(call, [[request] for request in requests]), whole
    for size in (1, 2, 3, 4, 13):
        turns = [
            [(request, rows[done : done + size]) for request, rows in requests]
            for done in range(0, max(len(rows) for _, rows in requests), size)
        ]
        yield f"pieces of {size}", _in_turns(call, turns), whole


def _as_from_states_of_zeros(call: Call) -> Comparisons:
    (channels, width), requests = call["weight"].shape, len(call["cu_seqlens"]) - 1
    states = call["x"].new_zeros(requests, width - 1, channels)
    yield "states of zeros", call(states=states, slots=torch.arange(requests, device=states.device)), call()


# A CPU runs the references, whose bits depend on the shapes and strides.
_ON_GPUS: Arguments = {"dtypes": (), "gpu_dtypes": FLOATS}
_RAGGED = [1, 0, 21, 2, 3, 4, 0, 9, 5]
_MANY = [1, 0, 130, *(37 * request % 23 for request in range(150))]
_SIZES: dict[str, Arguments] = {
    "width 4": {"channels": 1096, "bias": False},
    "width 3": {"channels": 72, "width": 3},
    "width 2 on odd channels": {"channels": 77, "width": 2},
}
_WITH_STATES = [
    Case("ragged", in_any_calls, typical=True, lengths=_RAGGED, channels=128, skipped=[7]),
    Case("decode", lengths=[1] * 19, channels=128, skipped=[4], padding=13),
    *(Case(name, lengths=_RAGGED, skipped=[3], padding=2, **sizes) for name, sizes in _SIZES.items()),
    *(
        Case(f"{name}, any call", in_any_calls, in_any_layout, **_ON_GPUS, lengths=_RAGGED, **sizes)
        for name, sizes in _SIZES.items()
    ),
    Case(
        "many requests", in_any_calls, small=False, **_ON_GPUS, lengths=_MANY, channels=2048, skipped=[9, 11]
    ),
]
_WITHOUT = [
    Case("ragged", _as_from_states_of_zeros, typical=True, lengths=_RAGGED, channels=128),
    *(Case(name, lengths=_RAGGED, padding=2, **sizes) for name, sizes in _SIZES.items()),
    Case(
        "many requests",
        _as_from_states_of_zeros,
        in_any_layout,
        small=False,
        **_ON_GPUS,
        lengths=_MANY,
        channels=264,
    ),
]
SUITES = [
    Suite(causal_conv1d, _from_states, _WITH_STATES, writes=["states"], empty={"lengths": [], "skipped": []}),
    Suite(causal_conv1d, _from_zeros, _WITHOUT, empty={"lengths": []}, label="causal_conv1d_from_zeros"),
]
