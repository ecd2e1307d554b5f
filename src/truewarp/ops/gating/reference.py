from torch import Tensor
from torch.nn import functional

from truewarp.ops.normalization.reference import normalize
from truewarp.ops.precision import widen


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    normed = normalize(x, weight, eps, 0.0)
    return (functional.silu(widen(gate)) * widen(normed)).to(x.dtype)


def modulate(x: Tensor, scale: Tensor, shift: Tensor, gate: Tensor, eps: float) -> Tensor:
    wide = widen(x)
    update = normalize(wide, scale, eps, 1.0) + widen(shift)
    return (wide + widen(gate).sigmoid() * update).to(x.dtype)
