"""From pairs of recordings to the first module that differs, and a heat map of the rest."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from truewarp.training.drift.recording import Recorder, Recording, Site

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Bits can differ where values do not, as with -0 and 0. The largest is that of opposite values, and of NaN.
_SMALLEST, _LARGEST = 1e-20, 2.0
_NOT_COMPARED = -1.0


@dataclass
class ModuleDrift:
    name: str
    class_name: str
    tokens_compared: int = 0
    tokens_differing: int = 0
    largest_difference: float = 0.0


@dataclass
class Origin:
    """The first module whose output differs."""

    module: str
    class_name: str
    prompt: int
    position: int
    # The module whose own code made the difference: `module`, or one that passed on a differing input.
    arises_in: str


@dataclass
class HeatMap:
    """One prompt, as [layer][token]."""

    # The largest relative difference of any module's output: 0 for the same bits, None if not compared.
    differences: list[list[float | None]]
    # The first module that differs, as an index into the comparison's modules.
    first_modules: list[list[int | None]]


@dataclass
class Comparison:
    first: Origin | None = None
    logprobs_compared: int = 0
    logprobs_differing: int = 0
    largest_logprob_difference: float = 0.0
    modules: list[ModuleDrift] = field(default_factory=list)
    layers: list[str] = field(default_factory=list)
    heat_maps: list[HeatMap] = field(default_factory=list)


class Tally:
    """Adds up one comparison over the prompts, so that their recordings need not be kept."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        names = dict.fromkeys(site.module for site in recorder.layouts if site.is_output)
        self._indices = {name: index for index, name in enumerate(names)}
        self._result = Comparison(
            modules=[ModuleDrift(name, recorder.class_name(name)) for name in names],
            layers=list(dict.fromkeys(map(_layer, names))),
        )
        # For each site that differs, the first prompt and position at which it does.
        self._places: dict[Site, tuple[int, int]] = {}

    def add(self, tokens: list[int], expected: Recording, found: Recording) -> None:
        result, unseen = self._result, torch.full((len(tokens),), _NOT_COMPARED)
        by_module = dict.fromkeys(self._indices, unseen)
        for site in expected.keys() & found.keys():
            differences = unseen.clone()
            for start, piece in found[site].items():
                end = start + len(piece)
                differences[start:end] = _relative_difference(expected[site][0][start:end], piece)
            if len(differing := (differences > 0).nonzero()):
                self._places.setdefault(site, (len(result.heat_maps), int(differing[0])))
            if site.is_output:
                by_module[site.module] = torch.maximum(by_module[site.module], differences)

        heat = dict.fromkeys(result.layers, unseen)
        firsts = dict.fromkeys(result.layers, torch.full((len(tokens),), -1))
        for index, module in enumerate(result.modules):
            differences, layer = by_module[module.name], _layer(module.name)
            module.tokens_compared += int((differences >= 0).sum())
            module.tokens_differing += int((differences > 0).sum())
            module.largest_difference = max(module.largest_difference, _rounded(differences.max()))
            firsts[layer] = firsts[layer].masked_fill((differences > 0) & (heat[layer] <= 0), index)
            heat[layer] = torch.maximum(heat[layer], differences)
        result.heat_maps.append(
            HeatMap(
                [[None if value < 0 else _rounded(value) for value in row.tolist()] for row in heat.values()],
                [[None if index < 0 else index for index in row.tolist()] for row in firsts.values()],
            )
        )
        self._add_logprobs(tokens, expected[self._recorder.logits], found[self._recorder.logits])

    def finish(self) -> Comparison:
        differing = [site for site in self._recorder.layouts if site in self._places]
        if first := next((site for site in differing if site.is_output), None):
            source = differing[0].module if differing[0].is_output else differing[0].caller
            class_name = self._recorder.class_name(first.module)
            self._result.first = Origin(first.module, class_name, *self._places[first], source)
        return self._result

    def _add_logprobs(self, tokens: list[int], *logits: dict[int, Tensor]) -> None:
        result = self._result
        expected, found = ([row for piece in pieces.values() for row in piece] for pieces in logits)
        # A row at a time, so that this softmax adds no dependence on shape of its own.
        for token, *rows in zip(tokens[1:], expected, found, strict=False):
            one, other = (row.double().log_softmax(0)[token].float() for row in rows)
            result.logprobs_compared += 1
            if one != other:
                gap = _rounded((one - other).abs().nan_to_num(torch.finfo(torch.float32).max))
                result.logprobs_differing += 1
                result.largest_logprob_difference = max(result.largest_logprob_difference, gap)


def _relative_difference(expected: Tensor, found: Tensor) -> Tensor:
    """For each token, return its largest difference over its largest value, or 0 for the same bits."""
    if expected.dtype != found.dtype:
        expected, found = _real(expected).double(), _real(found).double()
    expected, found = _real(expected), _real(found)
    bits = _INTEGERS[expected.element_size()]
    if torch.equal(expected.view(bits), found.view(bits)):
        return torch.zeros(len(found))
    differs = (expected.view(bits) != found.view(bits)).any(1)
    wide = torch.promote_types(expected.dtype, torch.float32)
    expected, found = expected.to(wide), found.to(wide)
    scale = torch.maximum(expected.abs().amax(1), found.abs().amax(1)).clamp(min=torch.finfo(wide).tiny)
    ratio = ((expected - found).abs().amax(1) / scale).nan_to_num(_LARGEST)
    return ratio.clamp(_SMALLEST, _LARGEST).float() * differs


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).flatten(1) if tensor.is_complex() else tensor


def _layer(module: str) -> str:
    """Return the numbered block that holds a module, or else the module itself."""
    block = re.match(r".*?\.\d+(?=\.|$)", module)
    return block[0] if block else module


def _rounded(value: Any) -> float:
    return float(f"{float(value):.3g}")
