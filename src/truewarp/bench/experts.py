"""Rows of a whole mixture-of-experts layer, from the router's product to the weighted sum."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from truewarp import ops
from truewarp.bench import timing
from truewarp.bench.operators import confirmed
from truewarp.bench.results import Ceilings, Row
from truewarp.bench.workloads import counted
from truewarp.ops.verification.suite import Draw, Outputs

GROUP, PEER = "moe", "torch _grouped_mm"
TOKENS = (1, 4, 16, 32, 64, 256, 1024, 8192)

# Qwen3-30B-A3B's layer.
_HIDDEN, _EXPERTS, _INNER, _TOP_K = 2048, 128, 768, 8
# The experts' format and block, and the format of the activations.
_FORMATS: dict[str, tuple[str, tuple[int, int], str | None]] = {
    "fp8": ("fp8", (128, 128), "fp8"),
    "int8": ("int8", (1, 0), "int8"),
    "int4": ("uint4", (1, 128), None),
}
# Of a row's norm. The peer of a quantised layer has its weights, but does not round its activations.
_TOLERANCE, _QUANTIZED_TOLERANCE = 2**-5, 2**-3
# Each batch chooses other experts, so that none finds its weights in the cache.
_BATCHES = 8


@dataclasses.dataclass(frozen=True)
class Layer:
    tokens: int
    format: str = "bf16"
    backward: bool = False

    @property
    def shape(self) -> str:
        return f"{self.format}{' with backward' * self.backward}, {counted(self.tokens, 'token')}"

    @property
    def name(self) -> str:
        return f"{GROUP} {self.shape}"


def layers() -> Iterator[Layer]:
    yield from map(Layer, TOKENS)
    yield Layer(8192, backward=True)
    yield from (Layer(tokens, name) for name in _FORMATS for tokens in (1, 16, 64, 512, 8192))


class _Weights(NamedTuple):
    router: Tensor
    gate_up: Any
    down: Any


def _route(x: Tensor, router: Tensor) -> tuple[Tensor, Tensor]:
    return ops.route(ops.linear(x, router, out_dtype=torch.float32), _TOP_K, renormalize=True)


def _truewarp(x: Tensor, router: Tensor, gate_up: Any, down: Any, activations: str | None = None) -> Tensor:
    return ops.moe(x, gate_up, down, *_route(x, router), activations=activations)


def _torch(x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """The softmax of the best logits is the renormalised softmax of all, and takes less work."""
    logits, experts = functional.linear(x, router).topk(_TOP_K, sorted=False)
    ids, order = experts.flatten().to(torch.int16).sort()
    ends = torch.searchsorted(
        ids, torch.arange(1, _EXPERTS + 1, device=x.device).to(ids.dtype), out_int32=True
    )
    gate, up = torch._grouped_mm(x[order // _TOP_K], gate_up.mT, ends).chunk(2, 1)
    rows = torch._grouped_mm(functional.silu(gate) * up, down.mT, ends)
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    return (rows[places.view(-1, _TOP_K)] * logits.float().softmax(1)[:, :, None]).sum(1).to(x.dtype)


def _compiled_torch() -> Callable[..., Any]:
    """Each size is compiled afresh. Code that was tuned for another can be several times slower."""
    torch.compiler.reset()
    return torch.compile(_torch, fullgraph=True, dynamic=False)


def _draw_tokens(draw: Draw, tokens: int, router: Tensor) -> Tensor:
    """Leave out tokens whose choice of experts could turn on a rounding, so that both sides do one job."""
    x = draw.normal(4 * tokens + 64, _HIDDEN)
    best = ops.linear(x, router, out_dtype=torch.float32).topk(_TOP_K + 1).values
    return x[best[:, -2] - best[:, -1] > 2**-5][:tokens].clone()


def _with_backward(forward: Callable[..., Tensor], upstream: Tensor, *inputs: Tensor) -> Outputs:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = forward(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, upstream)


def _agree(ours: Any, theirs: Any, tolerance: float) -> bool:
    if isinstance(ours, tuple):
        return all(_agree(*pair, tolerance) for pair in zip(ours, theirs, strict=True))
    sizes, errors = (torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32) for x in (ours, ours - theirs))
    return bool((errors <= tolerance * sizes).all())


def _least_seconds(layer: Layer, weights: _Weights, batches: list[Tensor], ceilings: Ceilings) -> float:
    """Only the experts that a batch chooses are read. The matrix ceiling is twice as high in 8 bits."""
    busy = sum(len(_route(x, weights.router)[1].unique()) for x in batches) / len(batches)
    moved = busy / _EXPERTS * (weights.gate_up.nbytes + weights.down.nbytes) + 2 * batches[0].nbytes
    flops = 6 * layer.tokens * _TOP_K * _HIDDEN * _INNER
    rate = ceilings.matmul_flops * (2 if layer.format in _FORMATS and _FORMATS[layer.format][2] else 1)
    return max(moved / ceilings.copy_bytes_per_second, flops / rate) * (3 if layer.backward else 1)


def measure(layer: Layer, device: torch.device, ceilings: Ceilings) -> Row:
    row, draw = Row(GROUP, layer.shape), Draw(device, torch.bfloat16)
    with timing.measuring(device), warnings.catch_warnings(action="ignore"):
        shapes = (_EXPERTS, _HIDDEN), (_EXPERTS, 2 * _INNER, _HIDDEN), (_EXPERTS, _HIDDEN, _INNER)
        weights = floats = _Weights(*(draw.normal(*shape, scale=shape[-1] ** -0.5) for shape in shapes))
        count = _BATCHES if layer.tokens <= 64 else 1
        batches = [_draw_tokens(draw, layer.tokens, weights.router) for _ in range(count)]
        ours: Callable[..., Any] = _truewarp
        name, peer, tolerance = PEER, _compiled_torch(), _TOLERANCE
        if layer.format in _FORMATS:
            stored, block, activations = _FORMATS[layer.format]
            weights = _Weights(
                floats.router, *(ops.quantize(each, stored, block=block) for each in floats[1:])
            )
            for quantized, decoded in zip(weights[1:], floats[1:], strict=True):
                ops.dequantize(quantized, out=decoded)
            ours = functools.partial(_truewarp, activations=activations)
            name, peer, tolerance = "truewarp in bf16", _truewarp, _QUANTIZED_TOLERANCE
        if layer.backward:
            upstream = draw.normal(layer.tokens, _HIDDEN)
            ours, peer = (functools.partial(_with_backward, each, upstream) for each in (ours, peer))

        def loop(function: Callable[..., Any], arguments: _Weights) -> timing.Loop:
            return timing.loop(device, [functools.partial(function, x, *arguments) for x in batches])

        def prepare(function: Callable[..., Any]) -> timing.Loop | None:
            agree = _agree(ours(batches[0], *weights), function(batches[0], *floats), tolerance)
            return loop(function, floats) if agree else None

        ((_, theirs),) = confirmed(row, [(name, peer)], prepare)
        row.seconds, row.peers[name] = timing.race(device, [loop(ours, weights), theirs])
        row.ceiling_share = _least_seconds(layer, weights, batches, ceilings) / row.seconds
    return row
