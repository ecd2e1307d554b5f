"""Copying what enters and leaves every module, for the tokens of one row."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from truewarp.training.drift.forwards import forward, vocabulary_size
from truewarp.training.drift.layouts import PROBES, Grid, Layout, infer_layout


@dataclass(frozen=True)
class Site:
    """One tensor that a forward passes to or from a module."""

    module: str
    # A module may be called several times in one forward.
    call: int
    is_output: bool
    # The keys and indices that lead to the tensor in the module's result.
    path: tuple[Any, ...] = ()
    caller: str = field(default="", compare=False)


# For each site, pieces [tokens, values] by the position of their first token.
Recording = dict[Site, dict[int, Tensor]]


class Recorder:
    """Learns the layout of each of a model's sites from two small batches, and then records them."""

    def __init__(self, model: Any) -> None:
        self._root = type(model).__name__
        self._modules = {name or self._root: module for name, module in model.named_modules()}
        self.logits = Site(self._root, 0, True, ("logits",))
        (first, calls), (second, other_calls) = (self._probe(model, lengths) for lengths in PROBES)

        # In the order of execution, in which a module's output follows those of its children.
        self.layouts: dict[Site, Layout] = {}
        self.bytes_per_token = 0
        for site, tensor in first.items():
            # Inside a mixture of experts, tokens are sorted by expert and a row's index says nothing.
            routed = "experts" in site.module.split(".")[:-1]
            if routed or site not in second or calls[site.module] != other_calls[site.module]:
                continue
            if layout := infer_layout(tensor.shape, second[site].shape):
                self.layouts[site] = layout
                values = torch.Size(axis for axis in layout.axes if isinstance(axis, int)).numel()
                self.bytes_per_token += values * tensor.element_size()
        compared = {site.module for site in self.layouts if site.is_output}
        returning = dict.fromkeys(site.module for site in first | second if site.is_output)
        self.unaligned = [name for name in returning if name not in compared]

    def class_name(self, module: str) -> str:
        return type(self._modules[module]).__name__

    @contextmanager
    def into(self, recording: Recording, grid: Grid, row: int = 0, position: int = 0) -> Iterator[None]:
        """Record one forward over `grid`, in which the tokens of `row` begin at `position`."""

        def keep(site: Site, tensor: Tensor) -> None:
            layout = self.layouts.get(site)
            if layout and (tokens := layout.tokens(tensor, grid, row)) is not None:
                # A copy, as the model may go on to change the tensor in place.
                copy = torch.empty(tokens.shape, dtype=tokens.dtype).copy_(tokens)
                recording.setdefault(site, {})[position] = copy

        with self._watching(keep):
            yield

    def _probe(self, model: Any, lengths: tuple[int, ...]) -> tuple[dict[Site, Tensor], Counter[str]]:
        seen: dict[Site, Tensor] = {}
        generator = torch.Generator().manual_seed(0)
        rows = [torch.randint(vocabulary_size(model), (n,), generator=generator).tolist() for n in lengths]
        with self._watching(lambda site, tensor: seen.update({site: tensor.to("meta")})) as calls:
            forward(model, rows)
        return seen, calls

    @contextmanager
    def _watching(self, see: Callable[[Site, Tensor], None]) -> Iterator[Counter[str]]:
        calls: Counter[str] = Counter()
        running = [self._root]

        def enter(name: str, module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
            given = arguments[0] if arguments else options.get("hidden_states")
            if isinstance(given, Tensor):
                see(Site(name, calls[name], False, caller=running[-1]), given)
            running.append(name)

        def leave(name: str, module: nn.Module, arguments: tuple[Any, ...], result: Any) -> None:
            running.pop()
            for path, tensor in _tensors(result):
                see(Site(name, calls[name], True, path), tensor)
            calls[name] += 1

        with ExitStack() as hooks:
            for name, module in self._modules.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, name), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(partial(leave, name)))
            yield calls


def _tensors(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, (*path, key))
