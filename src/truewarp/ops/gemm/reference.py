import math

from torch import Tensor
from torch.nn import functional

from truewarp.ops.activation.reference import activation
from truewarp.ops.precision import widen


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, fp32_out: bool) -> Tensor:
    if fp32_out:
        return functional.linear(widen(x), widen(weight), None if bias is None else widen(bias))
    return functional.linear(x, weight, bias)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str) -> Tensor:
    return activation(functional.linear(x, weight, bias), kind, True, math.inf)
