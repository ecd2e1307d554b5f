"""Multi-head latent attention (MLA) in its absorbed form: all heads read one row of the cache for each token.

Keys are cut into segments at fixed positions, which are folded from left to right as in `softmax_attention`.
One form serves every phase. Expanding the keys would make a prefill cheaper, but would round differently.
"""

from typing import Any

import torch
from torch import Tensor

from truewarp.ops.checks import (
    INDICES,
    check_like,
    check_number,
    check_tensor,
    check_writable,
    refuse_gradients,
    result,
)
from truewarp.ops.dispatch import Operator
from truewarp.ops.latent import reference
from truewarp.ops.latent.reference import CACHE_WIDTH, LATENT_WIDTH, ROTARY_WIDTH
from truewarp.ops.quantization import Quantized

_DTYPES = (torch.bfloat16, torch.float16)
_FORMATS, _BLOCKS = ("int8", "fp8"), ((1, 0), (1, 64), (1, 128))

# With `scales` the cache holds codes, of which `block` channels share a scale. A hint of 0 means unknown.
_LATENT_ATTENTION = Operator(
    "latent_attention",
    inputs="Tensor q, Tensor cache, Tensor? scales, int block, Tensor cu_seqlens_q, Tensor kv_lengths, "
    "Tensor page_table, bool causal, float scale, SymInt max_seqlen_k",
    outputs="Tensor out, Tensor? lse",
    reference=reference.latent_attention,
    triton="truewarp.ops.latent.launch:latent_attention",
    module="attention",
    cpu="reference",
)
_WRITE_LATENT = Operator(
    "write_latent",
    inputs="Tensor latent, Tensor rotary, Tensor slots, int block",
    outputs="Tensor cache, Tensor? scales",
    reference=reference.write_latent,
    module="attention",
    cpu="reference",
    differentiable=False,
    in_place=True,
)


def _check_cache(cache: Any, like: Tensor) -> tuple[Tensor, Tensor | None, int]:
    """Return the values, the scales if there are any, and the channels that share one."""
    shape = ("pages", "page_size", CACHE_WIDTH)
    if not isinstance(cache, Quantized):
        check_like("cache", cache, shape, like)
        parts: tuple[Tensor, Tensor | None, int] = cache, None, CACHE_WIDTH
    elif (
        cache.format not in _FORMATS
        or cache.block not in _BLOCKS
        or cache.zeros is not None
        or cache.hadamard
    ):
        raise ValueError(
            f"cache must be in {' or '.join(_FORMATS)} with block {' or '.join(map(str, _BLOCKS))}, and "
            f"without zeros or hadamard, not {cache}"
        )
    elif cache.dtype != like.dtype:
        raise TypeError(f"cache must have dtype {like.dtype}, not {cache.dtype}")
    else:
        check_tensor("cache", cache.values, shape, (cache.values.dtype,), like.device)
        parts = cache.values, cache.scales, cache.block[1] or CACHE_WIDTH
    if not parts[0].shape[0] or not parts[0].shape[1]:
        raise ValueError(f"cache has no slot: its shape is {list(parts[0].shape)}")
    return parts


def write_latent(latent: Tensor, rotary: Tensor, cache: Tensor | Quantized, slots: Tensor) -> None:
    """Store `latent`, [tokens, 512], and then `rotary`, [tokens, 64], in a cache of [pages, page_size, 576].

    `slots` is as for `write_kv`. A `Quantized` cache gets the codes and scales that `quantize` gives each
    row. It is in "int8" or "fp8", with a scale for each token or for each 64 or 128 channels. The last two
    give the rotary key a scale of its own. No gradient flows through a cache.
    """
    check_tensor("latent", latent, ("tokens", LATENT_WIDTH), _DTYPES)
    check_like("rotary", rotary, (latent.shape[0], ROTARY_WIDTH), latent)
    values, scales, block = _check_cache(cache, latent)
    check_tensor("slots", slots, latent.shape[:1], INDICES, latent.device)
    check_writable("cache", values)
    if scales is not None:
        check_writable("cache", scales)
    _WRITE_LATENT((latent, rotary, slots, block), (values, scales), callers_out=True)


def latent_attention(
    q: Tensor,
    cache: Tensor | Quantized,
    cu_seqlens_q: Tensor,
    kv_lengths: Tensor,
    page_table: Tensor,
    *,
    scale: float,
    causal: bool = True,
    max_seqlen_k: int | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Return `softmax(scale * q @ rows.T) @ rows[:, :512]` over each request's rows, [tokens, heads, 512].

    `q` is [tokens, heads, 576]: the query times the keys' up-projection, and then the rotary query. `cache`
    is as `write_latent` fills it, and a `Quantized` one gives the bits of its `dequantize`. `scale` has no
    default, because a model takes it from its heads' size before absorption. The other arguments are those
    of `paged_attention`. A head's bits do not depend on the number of heads either.

    On a CPU the reference runs, without the same-bits promise. Gradients come from the reference, and
    need a 16-bit cache. As in `attention`, an infinite or NaN key can spoil earlier queries of its own
    request.
    """
    check_tensor("q", q, ("tokens", "heads", CACHE_WIDTH), _DTYPES)
    parts = _check_cache(cache, q)
    if parts[1] is not None:
        refuse_gradients(q=q, cache=parts[1])
    check_tensor("cu_seqlens_q", cu_seqlens_q, ("requests + 1",), INDICES, q.device)
    if not cu_seqlens_q.shape[0]:
        raise ValueError("cu_seqlens_q is empty; it starts with 0 even when there is no request")
    requests = cu_seqlens_q.shape[0] - 1
    check_tensor("kv_lengths", kv_lengths, (requests,), INDICES, q.device)
    check_tensor("page_table", page_table, (requests, "pages"), INDICES, q.device)
    # A tile's largest score is found before scaling, which needs a scale that keeps their order.
    scale = check_number("scale", scale, 1e-30)
    hint = 0 if max_seqlen_k is None else check_number("max_seqlen_k", max_seqlen_k, 0, integer=True)
    outputs = (
        result(out, (*q.shape[:2], LATENT_WIDTH), q.dtype, q.device, apart_from=(q, parts[0])),
        q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None,
    )
    inputs = (q, *parts, cu_seqlens_q, kv_lengths, page_table, bool(causal), scale, hint)
    outputs = _LATENT_ATTENTION(inputs, outputs, callers_out=out is not None)
    return outputs if return_lse else outputs[0]
