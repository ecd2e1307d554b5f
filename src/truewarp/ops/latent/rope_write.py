"""DeepSeek-V4's step from its projections to its attention, whose one head of 512 is both key and value."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from truewarp.ops.checks import INDICES, check_like, check_number, check_tensor, check_writable, result
from truewarp.ops.dispatch import Operator
from truewarp.ops.latent import _DTYPES, _WRITE_LATENT, _check_cache
from truewarp.ops.latent.reference import CACHE_WIDTH, LATENT_WIDTH, ROTARY_WIDTH, write_latent
from truewarp.ops.normalization import rms_norm
from truewarp.ops.normalization.reference import normalize
from truewarp.ops.quantization import Quantized
from truewarp.ops.rotary import rope
from truewarp.ops.rotary.reference import rope as reference_rope

_UNROTATED = LATENT_WIDTH - ROTARY_WIDTH


def _reference(
    q: Tensor, latent: Tensor, positions: Tensor, cos_sin: Tensor, slots: Tensor, eps: float, block: int,
    out: Tensor, cache: Tensor, scales: Tensor | None,
) -> None:  # fmt: skip
    q, k = normalize(q, q.new_ones(LATENT_WIDTH), eps, 0.0), latent[:, None].clone()
    tails = q[..., _UNROTATED:], k[..., _UNROTATED:]
    q[..., _UNROTATED:], k[..., _UNROTATED:] = reference_rope(*tails, positions, cos_sin, True)
    write_latent(k[:, 0], torch.zeros_like(k[:, 0, :ROTARY_WIDTH]), slots, block, cache, scales)
    out.copy_(functional.pad(q, (0, ROTARY_WIDTH)))


def _in_parts(
    q: Tensor, latent: Tensor, positions: Tensor, cos_sin: Tensor, slots: Tensor, eps: float, block: int,
    out: Tensor, *cache: Any,
) -> None:  # fmt: skip
    """A CPU has kernels for the norm and the rotation, whose bits the reference's are not."""
    q, k = rms_norm(q.detach(), q.new_ones(LATENT_WIDTH), eps), latent.detach()[:, None].clone()
    tails = q[..., _UNROTATED:], k[..., _UNROTATED:]
    rope(*tails, positions, cos_sin.detach(), interleaved=True, out=tails)
    _WRITE_LATENT.run(k[:, 0], torch.zeros_like(k[:, 0, :ROTARY_WIDTH]), slots, block, *cache)
    out.copy_(functional.pad(q, (0, ROTARY_WIDTH)))


_ROPE_WRITE_LATENT = Operator(
    "rope_write_latent",
    inputs="Tensor q, Tensor latent, Tensor positions, Tensor cos_sin, Tensor slots, float eps, int block",
    outputs="Tensor out, Tensor cache, Tensor? scales",
    reference=_reference,
    module="attention",
    cpu=_in_parts,
    differentiable=False,
    in_place=True,
)


def rope_write_latent(
    q: Tensor,
    latent: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    cache: Tensor | Quantized,
    slots: Tensor,
    *,
    eps: float = 1e-6,
    out: Tensor | None = None,
) -> Tensor:
    """Normalise and rotate `q`, and rotate and store `latent`, in one launch, as DeepSeek-V4 does.

    Each head of `q`, [tokens, heads, 512], gets `rms_norm` with a weight of ones. The last 64 channels of `q`
    and of `latent`, [tokens, 512], get an interleaved `rope`. `write_latent` then stores the latent with a
    rotary key of zeros. The bits are those of these operators in turn.

    The result is `q` followed by zeros, [tokens, heads, 576], for `latent_attention` or `sparse_attention`.
    No gradient flows through this call.
    """
    check_tensor("q", q, ("tokens", "heads", LATENT_WIDTH), _DTYPES)
    check_like("latent", latent, (q.shape[0], LATENT_WIDTH), q)
    check_tensor("positions", positions, q.shape[:1], INDICES, q.device)
    check_tensor("cos_sin", cos_sin, ("positions", ROTARY_WIDTH), (torch.float32,), q.device)
    if not cos_sin.shape[0]:
        raise ValueError("cos_sin needs a row")
    values, scales, block = _check_cache(cache, q)
    check_tensor("slots", slots, q.shape[:1], INDICES, q.device)
    check_writable("cache", values)
    if scales is not None:
        check_writable("cache", scales)
    out = result(out, (*q.shape[:2], CACHE_WIDTH), q.dtype, q.device, apart_from=(q, latent, values))
    inputs = (q, latent, positions, cos_sin, slots, check_number("eps", eps, 0), block)
    return _ROPE_WRITE_LATENT(inputs, (out, values, scales), callers_out=True)[0]
