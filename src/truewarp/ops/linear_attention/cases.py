import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truewarp.ops.checks import FLOATS
from truewarp.ops.linear_attention import gated_delta_rule, lightning_attention
from truewarp.ops.linear_attention.reference import CHUNK
from truewarp.ops.verification.invariance import in_any_layout
from truewarp.ops.verification.suite import (
    BF16,
    FP16,
    Arguments,
    Call,
    Case,
    Comparisons,
    Draw,
    Invariance,
    Suite,
)

_PER_TOKEN = ("q", "k", "v", "log_decay", "beta")


def _offsets(lengths: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def _inputs(
    draw: Draw,
    lengths: Sequence[int],
    heads: tuple[int, int] = (1, 2),
    dims: tuple[int, int] = (128, 128),
    spare_slots: int = 2,
    skipped: Sequence[int] = (),
    **options: Any,
) -> Arguments:
    """`heads` and `dims` are those of keys and of values. Slots that no request has hold NaN."""
    tokens, requests = sum(lengths), len(lengths)
    states = draw.poison(requests + spare_slots, heads[1], dims[1], dims[0]).float()
    slots = draw.permutation(len(states))[:requests].int()
    states[slots] = draw.normal(requests, *states.shape[1:]).float() / 3
    slots[list(skipped)] = -1
    return {
        "q": draw.normal(tokens, heads[0], dims[0]),
        "k": draw.normal(tokens, heads[0], dims[0], scale=1 if options.get("normalize") else dims[0] ** -0.5),
        "v": draw.normal(tokens, heads[1], dims[1]),
        # From heads that forget within a few tokens to heads that remember many chunks.
        "log_decay": -torch.logspace(-2.5, -0.3, heads[1], device=draw.device),
        "states": states,
        "slots": slots,
        "cu_seqlens": _offsets(lengths, draw.device),
        **options,
    }


def _delta_inputs(draw: Draw, alike: float = 0.0, resets: bool = False, **parameters: Any) -> Arguments:
    """Keys that are `alike` make a chunk's system hard to solve. `resets` gives some tokens a decay of 0."""
    arguments = _inputs(draw, **parameters)
    shape = arguments["v"].shape[:2]
    arguments["k"] += draw.normal(*arguments["k"].shape[1:], scale=alike)
    arguments["log_decay"] = arguments["log_decay"] * draw.normal(*shape).abs()
    if resets:
        arguments["log_decay"][5::23] = -torch.inf
    return arguments | {"beta": draw.normal(*shape, scale=2).sigmoid()}


def _in_turns(call: Call, turns: Sequence[Sequence[tuple[int, int, int]]]) -> tuple[Tensor, Tensor]:
    """Make one call for each turn, which lists requests with the first and end tokens that they bring."""
    call, out = call.fresh(), torch.full_like(call["v"], torch.nan)
    per_token = [name for name in _PER_TOKEN if name in call.arguments and call[name].dim() > 1]
    for turn in filter(None, turns):
        rows = torch.cat([torch.arange(first, end) for _, first, end in turn]).to(out.device)
        out[rows] = call.replace(
            **{name: call[name][rows] for name in per_token},
            slots=call["slots"][[request for request, _, _ in turn]],
            cu_seqlens=_offsets([end - first for _, first, end in turn], out.device),
        ).invoke()[0]
    return out, call["states"]


def _spans(call: Call) -> list[tuple[int, int, int]]:
    return [(request, *span) for request, span in enumerate(itertools.pairwise(call["cu_seqlens"].tolist()))]


def in_any_company(call: Call) -> Comparisons:
    whole, spans = call(), _spans(call)
    yield "a second run", call(), whole
    yield "the requests reversed", _in_turns(call, [spans[::-1]]), whole
    for count in (1, 3, 32):
        turns = [spans[first : first + count] for first in range(0, len(spans), count)]
        yield f"{count} requests a call", _in_turns(call, turns), whole


def in_any_pieces(call: Call) -> Comparisons:
    """The recurrent form may be cut anywhere, and pieces of one token are decode."""
    whole, spans = call(), _spans(call)
    for size in (CHUNK, 3 * CHUNK) if call["form"] == "chunked" else (1, 7, CHUNK):
        turns = [
            [
                (request, at + done, min(at + done + size, end))
                for request, at, end in spans
                if at + done < end
            ]
            for done in range(0, max(end - start for _, start, end in spans), size)
        ]
        yield f"pieces of {size}", _in_turns(call, turns), whole


def _cases(form: str, **options: Any) -> list[Case]:
    def case(name: str, *invariances: Invariance, **changes: Any) -> Case:
        lengths = [1, 0, 9, 2, 3] if form == "recurrent" else [1, 0, 130, 2, 64]
        usual: Arguments = {"form": form, "lengths": lengths, "skipped": [3], **options}
        return Case(f"{form} {name}", *invariances, **usual | changes)

    splits = (in_any_company, in_any_pieces)
    many = [1, 63, 64, 65, 0, 300, *(1 + 37 * request % 150 for request in range(70))]
    return [
        case("ragged", *splits, typical=True, dtypes=FLOATS if form == "recurrent" else BF16 + FP16),
        case("views", in_any_layout, dtypes=BF16),
        case("narrow keys", heads=(2, 6), dims=(64, 256), scale=0.3, dtypes=FP16),
        case("heads of 64", heads=(3, 3), dims=(64, 64), dtypes=BF16),
        case("many requests", *splits, lengths=many, heads=(4, 8), small=False, dtypes=(), gpu_dtypes=BF16),
    ]


def _delta_cases() -> list[Case]:
    settings: dict[str, dict[str, Any]] = {
        "unnormalised": {"dtypes": FP16},
        "keys that are alike": {"normalize": True, "alike": 3.0, "dtypes": BF16 + FP16},
        "resets": {"normalize": True, "resets": True, "dtypes": FP16},
    }
    usual = _cases("recurrent", normalize=True) + _cases("chunked", normalize=True)
    return usual + [
        Case(f"{form} {name}", form=form, lengths=[length], **options)
        for form, length in (("recurrent", 30), ("chunked", 150))
        for name, options in settings.items()
    ]


_EMPTY: Arguments = {"lengths": [], "skipped": []}
SUITES = [
    Suite(
        gated_delta_rule, _delta_inputs, _delta_cases(), writes=["states"], empty=_EMPTY, differentiable=False
    ),
    Suite(
        lightning_attention,
        _inputs,
        _cases("recurrent") + _cases("chunked"),
        writes=["states"],
        empty=_EMPTY,
        differentiable=False,
    ),
]
