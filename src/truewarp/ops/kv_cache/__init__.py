"""The paged cache of keys and values."""

from typing import Any

import torch
from torch import Tensor

from truewarp.ops.checks import (
    FLOATS,
    INDICES,
    check_like,
    check_number,
    check_pair,
    check_tensor,
    check_writable,
    result_like,
)
from truewarp.ops.dispatch import Operator
from truewarp.ops.kv_cache import reference
from truewarp.ops.kv_cache.formats import Cache, check_caches, parts_of
from truewarp.ops.normalization import check_weight
from truewarp.ops.quantization.quantized import Quantized
from truewarp.ops.rotary import check_rope

_WRITE_KV = Operator(
    "write_kv",
    inputs="Tensor k, Tensor v, Tensor slots",
    outputs="Tensor k_cache, Tensor v_cache",
    reference=reference.write_kv,
    differentiable=False,
    in_place=True,
)
_ROPE_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor positions, Tensor cos_sin, Tensor slots, "
    "Tensor? q_weight, Tensor? k_weight, float eps, bool interleaved"
)
_ROPE_WRITE_KV = Operator(
    "rope_write_kv",
    inputs=_ROPE_INPUTS,
    outputs="Tensor q_out, Tensor k_cache, Tensor v_cache",
    reference=reference.rope_write_kv,
    differentiable=False,
    in_place=True,
)
_CODED_CACHES = (
    "Tensor k_codes, Tensor k_scales, Tensor? k_zeros, Tensor v_codes, Tensor v_scales, Tensor? v_zeros"
)
_WRITE_CODES = Operator(
    "write_quantized_kv",
    inputs="Tensor k, Tensor v, Tensor slots",
    outputs=_CODED_CACHES,
    reference=reference.write_quantized_kv,
    module="attention",
    cpu="reference",
    differentiable=False,
    in_place=True,
)


def _rope_then_write_codes(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, cos_sin: Tensor, slots: Tensor, *rest: Any
) -> None:
    """The keys and values pass through a plain cache of one page."""
    if not len(k):
        return
    staged, rows = k.new_empty(2, 1, *k.shape), torch.arange(len(k), device=k.device)
    _ROPE_WRITE_KV.run(q, k, v, positions, cos_sin, rows, *rest[:-6], *staged)
    _WRITE_CODES.run(*staged[:, 0], slots, *rest[-6:])


_ROPE_WRITE_CODES = Operator(
    "rope_write_quantized_kv",
    inputs=_ROPE_INPUTS,
    outputs=f"Tensor q_out, {_CODED_CACHES}",
    reference=reference.rope_write_quantized_kv,
    offer="rope_write_quantized_kv",
    parts=_rope_then_write_codes,
    module="attention",
    differentiable=False,
    in_place=True,
)


def _check_write(k: Tensor, v: Tensor, k_cache: Any, v_cache: Any, slots: Tensor) -> tuple[Any, ...]:
    """Return the tensors that the caches are made of."""
    check_like("v", v, k.shape, k)
    check_caches(k_cache, v_cache, ("pages", "page_size", *k.shape[1:]), k)
    check_tensor("slots", slots, k.shape[:1], INDICES, k.device)
    if not isinstance(k_cache, Quantized):
        check_writable("k_cache", k_cache)
        check_writable("v_cache", v_cache)
        return k_cache, v_cache
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        for part in parts_of(cache):
            if part is not None:
                check_writable(name, part)
    return *parts_of(k_cache), *parts_of(v_cache)


def write_kv(k: Tensor, v: Tensor, k_cache: Cache, v_cache: Cache, slots: Tensor) -> None:
    """Store `k` and `v`, [tokens, heads, dim], in caches of [pages, page_size, heads, dim].

    Token t goes to row `slots[t] % page_size` of page `slots[t] // page_size`. A slot of -1, or any
    other outside the cache, is skipped. Two tokens must not share a slot. The caches may have their
    strides in any order. No gradient flows through a cache.

    The caches may both be `Quantized` in int8, fp8 or uint4, with a scale for each head of each token.
    They then get the codes that `quantize` gives with `block=(1, 0)`.
    """
    check_tensor("k", k, ("tokens", "heads", "dim"), FLOATS)
    caches = _check_write(k, v, k_cache, v_cache, slots)
    (_WRITE_CODES if isinstance(k_cache, Quantized) else _WRITE_KV)((k, v, slots), caches, callers_out=True)


def rope_write_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    k_cache: Cache,
    v_cache: Cache,
    slots: Tensor,
    *,
    norm_weights: tuple[Tensor, Tensor] | None = None,
    eps: float = 1e-6,
    interleaved: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Rotate `q` and `k`, store `k` and `v` in the caches, and return `q`, all in one launch.

    With `norm_weights`, one for `q` and one for `k`, each head is first normalised. The bits are those
    of `rms_norm`, `rope` and `write_kv` in turn, whose docstrings describe the arguments. `k` itself is
    left as it is, and `out` may be `q`. This is for inference: no gradient flows through it.
    """
    check_rope(q, k, positions, cos_sin)
    caches = _check_write(k, v, k_cache, v_cache, slots)
    q_weight, k_weight = check_pair("norm_weights", norm_weights)
    if norm_weights is not None:
        check_weight("norm_weights[0]", q_weight, q)
        check_weight("norm_weights[1]", k_weight, k)
    eps = check_number("eps", eps, 0)
    is_quantized = isinstance(k_cache, Quantized)
    q_out = result_like(out, q, apart_from=(k, v) if is_quantized else (k, v, *caches))
    inputs = (q, k, v, positions, cos_sin, slots, q_weight, k_weight, eps, bool(interleaved))
    operator = _ROPE_WRITE_CODES if is_quantized else _ROPE_WRITE_KV
    return operator(inputs, (q_out, *caches), callers_out=True)[0]
