"""The gradients of routing. `permute` and `combine` are each other's transposes."""

from collections.abc import Sequence, Set
from functools import partial
from typing import Any

import torch
from torch import Tensor

from truewarp.ops import native
from truewarp.ops.dispatch import Gradients, zeros_view
from truewarp.ops.routing import launch, reference


def route(logits: Tensor, top_k: int, score: str, renormalize: bool, scale: float, *rest: Any) -> Gradients:
    """The experts are those that the kernel chose: at a near tie the reference might choose others."""
    *_, experts, chosen, upstream, _ = rest
    ids = experts if chosen is None else chosen
    if logits.device.type == "cpu":
        weigh = partial(reference.weigh, chosen=ids.long(), score=score, renormalize=renormalize, scale=scale)
        return {"logits": torch.func.vjp(weigh, logits)[1](upstream[0])[0]}
    gradient = logits.new_empty(logits.shape)
    kernel = native.kernel("route_backward", logits.device, "experts")
    kernel(logits, ids, score, renormalize, scale, upstream[0], gradient)
    return {"logits": gradient}


def permute_saves(x: Tensor, experts: Tensor, expert_count: int, *outputs: Tensor) -> Sequence[Any]:
    return zeros_view(x), experts, expert_count


def permute(
    x: Tensor, experts: Tensor, expert_count: int, upstream: Sequence[Tensor], wanted: Set[str]
) -> Gradients:
    # Keeping the outputs would keep the rows. Sorting rows without columns finds the places again.
    offsets, places = (x.new_empty(shape, dtype=torch.int32) for shape in (expert_count + 1, experts.shape))
    launch.permute(x[:, :0], experts, expert_count, x.new_empty(experts.numel(), 0), offsets, places)
    gradient, ones = x.new_empty(x.shape), x.new_ones((), dtype=torch.float32).expand(places.shape)
    native.kernel("combine", x.device, "experts")(upstream[0], places, ones, None, gradient)
    return {"x": gradient}


def combine(
    rows: Tensor,
    places: Tensor,
    weights: Tensor,
    shared: Tensor | None,
    upstream: Sequence[Tensor],
    wanted: Set[str],
) -> Gradients:
    d_rows, d_weights = rows.new_empty(rows.shape), weights.new_empty(weights.shape)
    taken = rows.new_zeros(len(rows), dtype=torch.uint8)
    kernel = native.kernel("combine_backward", rows.device, "experts")
    kernel(rows, places, weights, upstream[0], taken, d_rows, d_weights)
    return {"rows": d_rows, "weights": d_weights, "shared": upstream[0]}
