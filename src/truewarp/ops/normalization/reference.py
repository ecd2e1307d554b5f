from torch import Tensor

from truewarp.ops.precision import widen


def normalize(x: Tensor, weight: Tensor, eps: float, weight_offset: float) -> Tensor:
    wide = widen(x)
    scale = (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (wide * scale * (widen(weight) + weight_offset)).to(x.dtype)


def rms_norm(
    x: Tensor, weight: Tensor, second: Tensor | None, second_weight: Tensor, eps: float, weight_offset: float
) -> tuple[Tensor, Tensor | None]:
    first = normalize(x, weight, eps, weight_offset)
    return first, None if second is None else normalize(second, second_weight, eps, weight_offset)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, weight_offset: float
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return normalize(total, weight, eps, weight_offset), total
