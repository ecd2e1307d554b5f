"""Choosing the best keys for each query, and attending to those alone."""

from typing import Any

import torch
from torch import Tensor

from truewarp.ops.checks import (
    FLOATS,
    INDICES,
    check_number,
    check_shape,
    check_tensor,
    refuse_gradients,
    result,
)
from truewarp.ops.dispatch import Operator
from truewarp.ops.kv_cache.formats import CODES
from truewarp.ops.latent.reference import CACHE_WIDTH, LATENT_WIDTH
from truewarp.ops.quantization import Quantized
from truewarp.ops.selection import pages, reference
from truewarp.ops.softmax_attention import MAX_HEAD_SIZE

# Columns and positions are 32-bit in the kernels.
_MAX_COUNT = 1 << 30

_TOP_K = Operator(
    "top_k",
    inputs="Tensor scores, Tensor? lengths, int k",
    outputs="Tensor out",
    reference=reference.top_k,
    module="attention",
    cpu="reference",
    differentiable=False,
)
# Each cache comes as its values, scales and zeros. Without a `format` it has only the first.
_SPARSE_ATTENTION = Operator(
    "sparse_attention",
    inputs="Tensor q, Tensor cu_seqlens_q, Tensor kv_lengths, Tensor page_table, Tensor chosen, int block, "
    "bool causal, float scale, str format, int scale_block, "
    "Tensor k, Tensor? k_scales, Tensor? k_zeros, Tensor? v, Tensor? v_scales, Tensor? v_zeros",
    outputs="Tensor out, Tensor? lse",
    reference=reference.sparse_attention,
    parts=pages.attend,
    module="attention",
)


def top_k(scores: Tensor, k: int, *, lengths: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Return the columns of the `k` largest of each row of `scores`, [..., columns], as int32 [..., k].

    They come in ascending order of column, not of score. Ties go to the lower column. A row has only its
    first `lengths[...]` scores, clamped to the width. NaN and -inf are never chosen, and a row with fewer
    than `k` other scores ends in -1s.
    """
    check_tensor("scores", scores, ("...", "columns"), FLOATS)
    if scores.shape[-1] > _MAX_COUNT:
        raise ValueError(f"scores must have at most {_MAX_COUNT} columns, not {scores.shape[-1]}")
    k, rows = check_number("k", k, 1, _MAX_COUNT, integer=True), scores.shape[:-1]
    if lengths is not None:
        check_tensor("lengths", lengths, rows, INDICES, scores.device)
    apart = (scores,) if lengths is None else (scores, lengths)
    columns = result(out, (*rows, k), torch.int32, scores.device, apart_from=apart)
    return _TOP_K((scores, lengths, k), (columns,), callers_out=out is not None)[0]


def _check_cache(name: str, cache: Any, shape: tuple[int | str, ...], q: Tensor) -> tuple[Any, ...]:
    """Return its format, the channels that share a scale, and its three tensors."""
    if not isinstance(cache, Quantized):
        check_tensor(name, cache, shape, (q.dtype,), q.device)
        return "", 0, cache, None, None
    if cache.format not in CODES:
        raise TypeError(f"{name} must be in {' or '.join(CODES)}, not in {cache.format}")
    if cache.block[0] != 1 or cache.hadamard or cache.order is not None or cache.global_scales is not None:
        raise ValueError(f"{name} must have scales for each token, and no hadamard, order or global_scales")
    if cache.dtype != q.dtype:
        raise TypeError(f"{name} must have dtype {q.dtype}, not {cache.dtype}")
    check_shape(name, cache.shape, shape)
    check_tensor(name, cache.values, ("...",), (cache.values.dtype,), q.device)
    refuse_gradients(q=q)
    return cache.format, cache.block[1], cache.values, cache.scales, cache.zeros


def _check_caches(q: Tensor, k_cache: Any, v_cache: Any) -> tuple[Any, ...]:
    """Return the operator's inputs from `format` on."""
    if v_cache is None:
        check_tensor("q", q, ("tokens", "heads", CACHE_WIDTH), (torch.bfloat16, torch.float16))
        return *_check_cache("k_cache", k_cache, ("pages", "page_size", CACHE_WIDTH), q), None, None, None
    check_tensor("q", q, ("tokens", "heads", "dim"), FLOATS)
    if q.shape[2] % 8 or not 0 < q.shape[2] <= MAX_HEAD_SIZE:
        raise ValueError(f"q has head size {q.shape[2]}; multiples of 8 up to {MAX_HEAD_SIZE} are supported")
    keys = _check_cache("k_cache", k_cache, ("pages", "page_size", "heads", q.shape[2]), q)
    values = _check_cache("v_cache", v_cache, k_cache.shape, q)
    if keys[:2] != values[:2]:
        raise ValueError("v_cache must have the format and block of k_cache")
    if not k_cache.shape[2] or not q.shape[1] or q.shape[1] % k_cache.shape[2]:
        raise ValueError(f"k_cache has {k_cache.shape[2]} heads, which does not divide the {q.shape[1]} of q")
    return *keys, *values[2:]


def sparse_attention(
    q: Tensor,
    k_cache: Tensor | Quantized,
    v_cache: Tensor | Quantized | None,
    cu_seqlens_q: Tensor,
    kv_lengths: Tensor,
    page_table: Tensor,
    chosen: Tensor,
    *,
    block: int = 1,
    causal: bool = True,
    scale: float | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Return `paged_attention` of each query over the keys that it has chosen, reading no others.

    `chosen` is [tokens, choices] for all heads, or [tokens, kv_heads, choices]. A choice c names the
    positions from `c * block` up to `(c + 1) * block` in the query's request. Positions that the query could
    not see in `paged_attention` are skipped, and so is a choice of -1. A repeated choice may count twice.

    The bits are those of `paged_attention` over the chosen keys in the order given, except that a block
    which the query sees only in part comes last. So choosing every key in order gives the dense bits.

    With `v_cache=None`, `k_cache` is a latent cache, and `q`, `scale` and the result are as for
    `latent_attention`. The tensors of the caches must all have their pages, slots and heads in the same
    arrangement. Gradients come from the reference.
    """
    caches = _check_caches(q, k_cache, v_cache)
    if not k_cache.shape[0] or not k_cache.shape[1]:
        raise ValueError(f"k_cache has no slot: its shape is {list(k_cache.shape)}")
    check_tensor("cu_seqlens_q", cu_seqlens_q, ("requests + 1",), INDICES, q.device)
    if not cu_seqlens_q.shape[0]:
        raise ValueError("cu_seqlens_q is empty; it starts with 0 even when there is no request")
    check_tensor("kv_lengths", kv_lengths, (cu_seqlens_q.shape[0] - 1,), INDICES, q.device)
    check_tensor("page_table", page_table, (kv_lengths.shape[0], "pages"), INDICES, q.device)
    by_head = v_cache is not None and isinstance(chosen, Tensor) and chosen.dim() == 3
    lists = (q.shape[0], k_cache.shape[2]) if by_head else (q.shape[0],)
    check_tensor("chosen", chosen, (*lists, "choices"), INDICES, q.device)
    block = check_number("block", block, 1, _MAX_COUNT, integer=True)
    if max(chosen.shape[-1] * block, page_table.shape[1] * k_cache.shape[1]) > _MAX_COUNT:
        raise ValueError(f"chosen and page_table may each span at most {_MAX_COUNT} keys")
    if scale is None and v_cache is None:
        raise ValueError("scale must be given for a latent cache")
    scale = q.shape[2] ** -0.5 if scale is None else check_number("scale", scale, 1e-30)

    shape = (*q.shape[:2], LATENT_WIDTH if v_cache is None else q.shape[2])
    apart = [x for x in (q, caches[2], caches[5]) if x is not None]
    outputs = (
        result(out, shape, q.dtype, q.device, apart_from=apart),
        q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None,
    )
    chosen = chosen if by_head else chosen[:, None]
    inputs = (q, cu_seqlens_q, kv_lengths, page_table, chosen, block, bool(causal), scale, *caches)
    outputs = _SPARSE_ATTENTION(inputs, outputs, callers_out=out is not None)
    return outputs if return_lse else outputs[0]
