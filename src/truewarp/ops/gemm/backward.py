"""The products' gradients. They need only repeat from run to run, so torch's own products serve."""

import math
from collections.abc import Sequence, Set

import torch
from torch import Tensor

from truewarp.ops import gemm
from truewarp.ops.activation import gated_gradient
from truewarp.ops.dispatch import Gradients


def _differentiate(x: Tensor, weight: Tensor, upstream: Tensor, wanted: Set[str]) -> Gradients:
    # To use the tensor cores, an fp32 output's gradient is rounded first, as that of `linear(...).float()`
    # would be. Most CPUs have no 16-bit products, and torch's stand-ins are slow.
    dtype = x.dtype if x.is_cuda else torch.float32
    rows = math.prod(x.shape[:-1])
    upstream = upstream.reshape(rows, len(weight))
    factor = upstream.to(dtype)
    found = {}
    if "x" in wanted:
        found["x"] = (factor @ weight.to(dtype)).view(x.shape)
    if "weight" in wanted:
        found["weight"] = factor.T @ x.reshape(rows, x.shape[-1]).to(dtype)
    if "bias" in wanted:
        found["bias"] = upstream.sum(0)
    return {name: gradient.to(x.dtype) for name, gradient in found.items()}


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    fp32_out: bool,
    upstream: Sequence[Tensor],
    wanted: Set[str],
) -> Gradients:
    return _differentiate(x, weight, upstream[0], wanted)


def gated_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, kind: str, upstream: Sequence[Tensor], wanted: Set[str]
) -> Gradients:
    # The product is computed again, with the same bits. Saved, it would be a layer's largest activation.
    return _differentiate(x, weight, gated_gradient(gemm.linear(x, weight, bias), kind, upstream[0]), wanted)
