"""Exact softmax attention with grouped heads, over packed or paged keys.

A request's keys are cut into segments at fixed positions, a few short ones and then one every 1024. Each
segment runs a fresh online softmax, and the segments are folded from left to right by one formula.
Whether one worker takes all the segments, as in prefill, or each has its own, as in decode, is then
only a matter of scheduling.
"""

from typing import Any

import torch
from torch import Tensor

from truewarp.ops.checks import FLOATS, INDICES, check_like, check_number, check_tensor, result_like
from truewarp.ops.dispatch import Backward, Operator
from truewarp.ops.kv_cache.formats import Cache, check_caches
from truewarp.ops.softmax_attention import reference
from truewarp.ops.softmax_attention.masks import SCHEMA, Masks, check_masks
from truewarp.ops.softmax_attention.quantized import check_coding, coding
from truewarp.ops.softmax_attention.quantized import reference as quantized_reference

MAX_HEAD_SIZE = 256

# Packed keys are [keys, heads, dim], with their offsets in `key_extents` and no page table. Paged keys
# are [pages, page_size, heads, dim], with their lengths in `key_extents`. A hint of 0 means unknown.
_ATTENTION = Operator(
    "attention",
    inputs="Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor key_extents, Tensor? page_table, "
    f"bool causal, float scale, SymInt max_seqlen_q, SymInt max_seqlen_k, {SCHEMA}",
    outputs="Tensor out, Tensor? lse",
    reference=reference.attention,
    triton="truewarp.ops.softmax_attention.launch:attention",
    backward=Backward("truewarp.ops.softmax_attention.backward:unshared", needs_outputs=True),
)


def _with_repeated_prompts(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, cu_prompts: Tensor,
    *rest: Any,
) -> None:  # fmt: skip
    k, v, cu_seqlens_k = reference.repeat_prompts(k, v, cu_seqlens_k, cu_prompts)
    _ATTENTION.run(q, k, v, cu_seqlens_q, cu_seqlens_k, None, *rest)


# Either way of running it puts each key at its absolute position, so the usual kernels give the usual bits.
_SHARED_PROMPT_ATTENTION = Operator(
    "shared_prompt_attention",
    inputs="Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, Tensor cu_prompts, "
    f"bool causal, float scale, SymInt max_seqlen_q, SymInt max_seqlen_k, {SCHEMA}",
    outputs="Tensor out, Tensor? lse",
    reference=reference.shared_prompt_attention,
    triton="truewarp.ops.softmax_attention.prompts:attention",
    parts=_with_repeated_prompts,
    backward=Backward("truewarp.ops.softmax_attention.backward:packed", needs_outputs=True),
)


def _on_decoded_pages(*arguments: Any) -> None:
    *inputs, out, lse = arguments
    if coding.split(arguments[:-2])[1].int8_products:
        _QUANTIZED_ATTENTION._run_reference(*arguments)
    else:
        _ATTENTION.run(*quantized_reference.decode_used_pages(*inputs), out, lse)


_QUANTIZED_ATTENTION = Operator(
    "quantized_attention",
    inputs="Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor kv_lengths, Tensor page_table, "
    f"bool causal, float scale, SymInt max_seqlen_q, SymInt max_seqlen_k, {SCHEMA}, {coding.SCHEMA}",
    outputs="Tensor out, Tensor? lse",
    reference=quantized_reference.attention,
    triton="truewarp.ops.softmax_attention.launch:quantized_attention",
    cpu=_on_decoded_pages,
    differentiable=False,
)


def _check_queries(q: Tensor, cu_seqlens_q: Tensor) -> int:
    """Return the number of requests."""
    check_tensor("q", q, ("tokens", "heads", "dim"), FLOATS)
    if q.shape[2] % 8 or not 0 < q.shape[2] <= MAX_HEAD_SIZE:
        raise ValueError(f"q has head size {q.shape[2]}; multiples of 8 up to {MAX_HEAD_SIZE} are supported")
    check_tensor("cu_seqlens_q", cu_seqlens_q, ("requests + 1",), INDICES, q.device)
    if not cu_seqlens_q.shape[0]:
        raise ValueError("cu_seqlens_q is empty; it starts with 0 even when there is no request")
    return cu_seqlens_q.shape[0] - 1


def _check_groups(name: str, keys: Cache, q: Tensor) -> None:
    if not keys.shape[-2] or not q.shape[1] or q.shape[1] % keys.shape[-2]:
        raise ValueError(f"{name} has {keys.shape[-2]} heads, which does not divide the {q.shape[1]} of q")


def _attend(
    operator: Operator,
    tensors: tuple[Any, ...],
    causal: bool,
    scale: float | None,
    masks: Masks,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    return_lse: bool,
    out: Tensor | None,
    extra: tuple[Any, ...] = (),
) -> Any:
    q, k, v = tensors[:3]
    # A tile's largest score is found before scaling, which needs a scale that keeps their order.
    scale = q.shape[2] ** -0.5 if scale is None else check_number("scale", scale, 1e-30)
    hints = [
        0 if hint is None else check_number(name, hint, 0, integer=True)
        for name, hint in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k))
    ]
    # The backward kernels start from the log-sum-exp.
    trains = torch.is_grad_enabled() and (
        q.requires_grad
        or k.requires_grad
        or v.requires_grad
        or (masks.sinks is not None and masks.sinks.requires_grad)
    )
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse or trains else None
    outputs = (result_like(out, q, apart_from=tensors[:3]), lse)
    outputs = operator(
        (*tensors, bool(causal), scale, *hints, *masks, *extra), outputs, callers_out=out is not None
    )
    return outputs if return_lse else outputs[0]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    cu_prompts: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    key_ranges: Tensor | None = None,
    parents: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Return `softmax(scale * q @ k.T) @ v` for each request of a packed batch, [tokens, heads, dim].

    Request b owns rows `cu_seqlens_q[b]` to `cu_seqlens_q[b + 1]` of `q`, and likewise of `k` and `v`,
    whose head count divides that of `q`. The causal mask aligns to the end of the keys: the last query
    sees them all. `scale` is `dim ** -0.5` by default. A query that sees no key, or belongs to no
    request, gives zeros. `return_lse` adds the fp32 natural log-sum-exp of the scaled scores,
    [tokens, heads], which is -inf for such a query.

    `cu_prompts` lets requests share a prompt. Of requests `cu_prompts[p]` to `cu_prompts[p + 1]`, the
    first is the prompt and the others continue it: each has the prompt's keys followed by its own, and
    gets the bits that it would with a copy of them. With [0, 3, 5], requests 1 and 2 continue request 0,
    and 4 continues 3. Requests outside these ranges stand alone.

    A query sees the keys that every mask allows. Positions count from its request's first key.

    - `window`: only that many keys, its own being the last.
    - `key_ranges`, [tokens, 2]: only positions from `key_ranges[t, 0]` up to `key_ranges[t, 1]`.
    - `parents`, [tokens], makes each request's queries a draft tree, whose keys are the request's last, in
      the same order. Each names an earlier query of its request, counted from the first, or is -1. A node
      sees the prefix, its ancestors and itself, and gets the bits of decoding that path. A tree's gradients
      come from the reference.
    - `soft_cap` turns each scaled score s into `soft_cap * tanh(s / soft_cap)`.
    - `sinks`, [heads], adds to every softmax of a head one more score, whose value is zero. It is neither
      scaled nor capped, and counts in the log-sum-exp.

    The maximum lengths only guide scheduling: a wrong one costs time and changes no bit.

    Outside the promise: an infinite or NaN value can turn into NaN the outputs of some queries of its
    own request that do not see it, because a masked key counts with weight zero.
    """
    _check_queries(q, cu_seqlens_q)
    check_like("k", k, ("keys", "heads", q.shape[2]), q)
    check_like("v", v, k.shape, q)
    _check_groups("k", k, q)
    check_tensor("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape, INDICES, q.device)
    if cu_prompts is not None:
        check_tensor("cu_prompts", cu_prompts, ("prompts + 1",), INDICES, q.device)
        if not cu_prompts.shape[0]:
            raise ValueError("cu_prompts is empty; it starts with 0 even when there is no prompt")
        if parents is not None:
            raise ValueError("parents cannot be used with cu_prompts; every other mask is supported")
    operator = _ATTENTION if cu_prompts is None else _SHARED_PROMPT_ATTENTION
    tensors = (q, k, v, cu_seqlens_q, cu_seqlens_k, cu_prompts)
    masks = check_masks(q, causal, window, soft_cap, sinks, key_ranges, parents)
    return _attend(operator, tensors, causal, scale, masks, max_seqlen_q, max_seqlen_k, return_lse, out)


def paged_attention(
    q: Tensor,
    k_cache: Cache,
    v_cache: Cache,
    cu_seqlens_q: Tensor,
    kv_lengths: Tensor,
    page_table: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    key_ranges: Tensor | None = None,
    parents: Tensor | None = None,
    int8_products: str | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Return what `attention` does, bit for bit, with keys and values read from pages.

    The caches are [pages, page_size, heads, dim], with strides in any order. Request b has
    `kv_lengths[b]` keys, this call's own included, and its key i lies in row `i % page_size` of page
    `page_table[b, i // page_size]`. Nothing past a request's length is read. One call may mix prefill
    and decode. A page id outside the cache is clamped into it, and a length to the table's width.

    Its gradients come from the reference, which is slow. Train with `attention`.

    Caches that are `Quantized`, as `write_kv` describes, give the bits of their dequantised copies, and no
    gradients. On int8 ones, `int8_products="qk"` quantises each head of `q` and takes exact integer scores.
    `"qk_pv"` also quantises the weights, in runs of 64 keys. Those two take heads of 64 and 128, and on a
    CPU are outside the promise.
    """
    requests = _check_queries(q, cu_seqlens_q)
    check_caches(k_cache, v_cache, ("pages", "page_size", "heads", q.shape[2]), q)
    _check_groups("k_cache", k_cache, q)
    if not k_cache.shape[0] or not k_cache.shape[1]:
        raise ValueError(f"k_cache has no slot: its shape is {list(k_cache.shape)}")
    check_tensor("kv_lengths", kv_lengths, (requests,), INDICES, q.device)
    check_tensor("page_table", page_table, (requests, "pages"), INDICES, q.device)
    coded = check_coding(q, k_cache, v_cache, sinks, int8_products)
    k, v = (k_cache.values, v_cache.values) if coded else (k_cache, v_cache)
    operator, tensors = (
        _QUANTIZED_ATTENTION if coded else _ATTENTION,
        (q, k, v, cu_seqlens_q, kv_lengths, page_table),
    )
    masks = check_masks(q, causal, window, soft_cap, sinks, key_ranges, parents)
    return _attend(
        operator, tensors, causal, scale, masks, max_seqlen_q, max_seqlen_k, return_lse, out, coded or ()
    )
