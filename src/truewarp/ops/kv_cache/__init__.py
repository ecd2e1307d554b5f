"""The paged cache of keys and values."""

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
from truewarp.ops.normalization import check_weight
from truewarp.ops.rotary import check_rope

_WRITE_KV = Operator(
    "write_kv",
    inputs="Tensor k, Tensor v, Tensor slots",
    outputs="Tensor k_cache, Tensor v_cache",
    reference=reference.write_kv,
    differentiable=False,
    in_place=True,
)
_ROPE_WRITE_KV = Operator(
    "rope_write_kv",
    inputs="Tensor q, Tensor k, Tensor v, Tensor positions, Tensor cos_sin, Tensor slots, "
    "Tensor? q_weight, Tensor? k_weight, float eps, bool interleaved",
    outputs="Tensor q_out, Tensor k_cache, Tensor v_cache",
    reference=reference.rope_write_kv,
    differentiable=False,
    in_place=True,
)


def _check_write(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    check_like("v", v, k.shape, k)
    check_like("k_cache", k_cache, ("pages", "page_size", *k.shape[1:]), k)
    check_like("v_cache", v_cache, k_cache.shape, k)
    check_tensor("slots", slots, k.shape[:1], INDICES, k.device)
    check_writable("k_cache", k_cache)
    check_writable("v_cache", v_cache)


def write_kv(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    """Store `k` and `v`, [tokens, heads, dim], in caches of [pages, page_size, heads, dim].

    Token t goes to row `slots[t] % page_size` of page `slots[t] // page_size`. A slot of -1, or any
    other outside the cache, is skipped. Two tokens must not share a slot. The caches may have their
    strides in any order. No gradient flows through a cache.
    """
    check_tensor("k", k, ("tokens", "heads", "dim"), FLOATS)
    _check_write(k, v, k_cache, v_cache, slots)
    _WRITE_KV((k, v, slots), (k_cache, v_cache), callers_out=True)


def rope_write_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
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
    _check_write(k, v, k_cache, v_cache, slots)
    q_weight, k_weight = check_pair("norm_weights", norm_weights)
    if norm_weights is not None:
        check_weight("norm_weights[0]", q_weight, q)
        check_weight("norm_weights[1]", k_weight, k)
    eps = check_number("eps", eps, 0)
    q_out = result_like(out, q, apart_from=(k, v, k_cache, v_cache))
    inputs = (q, k, v, positions, cos_sin, slots, q_weight, k_weight, eps, bool(interleaved))
    return _ROPE_WRITE_KV(inputs, (q_out, k_cache, v_cache), callers_out=True)[0]
