"""Attention that keeps one matrix for each request and head, in place of a cache of keys and values."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from truewarp.ops.checks import (
    FLOATS,
    INDICES,
    check_like,
    check_number,
    check_tensor,
    check_writable,
    refuse_gradients,
    result_like,
)
from truewarp.ops.dispatch import Operator
from truewarp.ops.linear_attention import reference

Form = Literal["chunked", "recurrent"]

KEY_SIZES = (64, 128)
VALUE_SIZES = (64, 128, 256)

# Lightning attention is the call without `beta`.
_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor log_decay, Tensor? beta, Tensor slots, Tensor cu_seqlens, "
    "bool normalize, float scale"
)
_FORMS = {
    form: Operator(
        f"{form}_linear_attention",
        inputs=_INPUTS,
        outputs="Tensor out, Tensor states",
        reference=specification,
        triton=launcher,
        module="recurrent",
        cpu="reference",
        differentiable=False,
        in_place=True,
    )
    for form, specification, launcher in (
        ("chunked", reference.chunked, "truewarp.ops.linear_attention.launch:chunked"),
        ("recurrent", reference.recurrent, None),
    )
}


def _check_size(name: str, tensor: Tensor, sizes: Sequence[int]) -> None:
    if tensor.shape[2] not in sizes:
        supported = ", ".join(map(str, sizes))
        raise ValueError(f"{name} has heads of size {tensor.shape[2]}; the supported sizes are {supported}")


def _check_heads(q: Tensor, k: Tensor, v: Tensor, form: Form) -> None:
    if form not in _FORMS:
        raise ValueError(f"form must be {' or '.join(map(repr, _FORMS))}, not {form!r}")
    check_tensor("q", q, ("tokens", "key_heads", "key_dim"), FLOATS)
    if form == "chunked" and q.dtype == torch.float32:
        raise TypeError("q must be bf16 or fp16 in the chunked form; form='recurrent' also takes fp32")
    _check_size("q", q, KEY_SIZES)
    check_like("k", k, q.shape, q)
    check_like("v", v, (q.shape[0], "heads", "value_dim"), q)
    _check_size("v", v, VALUE_SIZES)
    if q.shape[1] == 0 or v.shape[1] == 0 or v.shape[1] % q.shape[1]:
        raise ValueError(f"v has {v.shape[1]} heads, which is no positive multiple of the {q.shape[1]} of q")


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    states: Tensor,
    slots: Tensor,
    cu_seqlens: Tensor,
    form: Form,
    normalize: bool,
    scale: float | None,
    out: Tensor | None,
) -> Tensor:
    check_tensor("states", states, ("slots", *v.shape[1:], q.shape[2]), (torch.float32,), q.device)
    check_writable("states", states)
    check_tensor("slots", slots, ("requests",), INDICES, q.device)
    check_tensor("cu_seqlens", cu_seqlens, (slots.shape[0] + 1,), INDICES, q.device)
    refuse_gradients("the linear attentions", q=q, k=k, v=v, log_decay=log_decay, beta=beta)
    scale = q.shape[2] ** -0.5 if scale is None else check_number("scale", scale)
    out = result_like(out, v, apart_from=(q, k, v, states))
    inputs = (q, k, v, log_decay, beta, slots, cu_seqlens, normalize, scale)
    return _FORMS[form](inputs, (out, states), callers_out=True)[0]


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    states: Tensor,
    slots: Tensor,
    cu_seqlens: Tensor,
    *,
    form: Form = "recurrent",
    normalize: bool = False,
    scale: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """For each token in turn, set S = a S + beta (v - a S k) k^T and return scale S q, shaped like `v`.

    `q` and `k` are [tokens, key_heads, key_dim], and `v` is [tokens, heads, value_dim]. Neighbouring heads
    share a key head. `log_decay`, in fp32, and `beta` are [tokens, heads], and a = exp(log_decay) is at
    most 1. `normalize` first divides each head of `q` and `k` by sqrt(its sum of squares + 1e-6). `scale`
    is key_dim ** -0.5 by default.

    Request r has the tokens from `cu_seqlens[r]` to `cu_seqlens[r + 1]`, and updates `states[slots[r]]` in
    place. `states` is fp32 [slots, heads, value_dim, key_dim], and a new request's slot must hold zeros.
    A slot of -1, or any other outside `states`, gives rows of zeros. Two requests must not share a slot.

    On a GPU, a request has the same bits in any batch. The "recurrent" `form` also has them however the
    request is split among calls, so prefill equals decode. The "chunked" form is for long prompts. It
    rounds differently, and keeps its bits only across splits at multiples of 64 tokens. A CPU runs the
    reference, with no promise about bits. There is no backward.
    """
    _check_heads(q, k, v, form)
    check_tensor("log_decay", log_decay, v.shape[:2], (torch.float32,), q.device)
    check_like("beta", beta, v.shape[:2], q)
    return _attend(q, k, v, log_decay, beta, states, slots, cu_seqlens, form, bool(normalize), scale, out)


def lightning_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    states: Tensor,
    slots: Tensor,
    cu_seqlens: Tensor,
    *,
    form: Form = "recurrent",
    scale: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """For each token in turn, set S = exp(log_decay) S + v k^T and return scale S q, shaped like `v`.

    `log_decay` is fp32 [heads], and at most 0. All else is as for `gated_delta_rule`.
    """
    _check_heads(q, k, v, form)
    check_tensor("log_decay", log_decay, v.shape[1:2], (torch.float32,), q.device)
    return _attend(q, k, v, log_decay, None, states, slots, cu_seqlens, form, False, scale, out)
