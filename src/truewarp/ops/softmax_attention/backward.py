"""Launches the backward kernels of packed attention."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from truewarp.ops import gpu
from truewarp.ops.dispatch import Gradients
from truewarp.ops.softmax_attention import schedule
from truewarp.ops.softmax_attention.backward_kernels import key_gradients_kernel, query_gradients_kernel
from truewarp.ops.softmax_attention.masks import Masks

_PACK = 8


def _heads(x: Tensor) -> tuple[Tensor, int, int]:
    """Describe `x` to the kernels. An unaligned view is copied, so that one code path sums every layout."""
    if x.stride(2) != 1 or x.stride(1) % _PACK or x.stride(0) % _PACK or x.data_ptr() % 16:
        x = x.clone(memory_format=torch.contiguous_format)
    return x, x.stride(0) // _PACK, x.stride(1) // _PACK


def packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    cu_prompts: Tensor | None,
    causal: bool,
    scale: float,
    _max_seqlen_q: int,
    _max_seqlen_k: int,
    window: int,
    soft_cap: float,
    sinks: Tensor | None,
    key_ranges: Tensor | None,
    parents: Tensor | None,
    out: Tensor,
    lse: Tensor,
    upstream: Sequence[Tensor | None],
    wanted: Collection[str],
) -> Gradients | None:
    """A draft tree is left to the reference."""
    (tokens, heads, dim), (keys, kv_heads, _) = q.shape, k.shape
    if not tokens or not keys:
        found = {"q": q.new_zeros(q.shape), "k": k.new_zeros(k.shape), "v": v.new_zeros(v.shape)}
        return found | {"sinks": lse.new_zeros(heads) if upstream[1] is None else upstream[1].sum(0)}
    if parents is not None:
        return None
    masks = Masks(window, soft_cap, sinks, key_ranges)
    d_out = out.new_zeros(dim).expand(out.shape) if upstream[0] is None else upstream[0]
    d_lse = None if upstream[1] is None else upstream[1].contiguous()
    requests, group, padded_dim = len(cu_seqlens_q) - 1, heads // kv_heads, schedule.pad_head(dim)
    of_queries, of_keys = schedule.choose_backward_tiles(padded_dim, q.dtype, gpu.describe(q.device))
    query_tiles = tokens * group // of_queries.rows + requests + 2
    key_tiles = keys // of_keys.keys + requests + 2
    inputs = [_heads(x) for x in (q, k, v, d_out)]
    batch = (
        *lse.new_empty(2, kv_heads, query_tiles, of_queries.rows),
        *(None if x is None else x.contiguous() for x in (cu_seqlens_q, cu_seqlens_k, cu_prompts)),
        tokens, keys, requests, 0 if cu_prompts is None else len(cu_prompts) - 1, query_tiles,
        scale, masks.scales(scale)[1], *masks.for_triton(scale)[:-1],
        kv_heads, group, dim, padded_dim, causal,
    )  # fmt: skip

    d_q, sink_terms = q.new_empty(q.shape), None if sinks is None else lse.new_zeros(lse.shape)
    with torch.cuda.device_of(q):
        # Fusing the row sums with their products would keep more values alive than there are registers.
        query_gradients_kernel[(query_tiles * kv_heads,)](
            *inputs, _heads(out), lse.contiguous(), d_lse, _heads(d_q), sink_terms, *batch,
            of_queries.rows, of_queries.keys, num_warps=of_queries.warps, num_stages=of_queries.stages,
            enable_fp_fusion=False,
        )  # fmt: skip
        d_sinks = None if sink_terms is None else sink_terms.sum(0)
        if "k" not in wanted and "v" not in wanted:
            return {"q": d_q, "sinks": d_sinks}
        d_k, d_v = k.new_empty(k.shape), v.new_empty(v.shape)
        key_gradients_kernel[(key_tiles * kv_heads,)](
            *inputs, _heads(d_k), _heads(d_v), *batch, of_keys.rows, of_keys.keys, of_queries.rows,
            num_warps=of_keys.warps, num_stages=of_keys.stages,
        )  # fmt: skip
    return {"q": d_q, "k": d_k, "v": d_v, "sinks": d_sinks}


def unshared(q: Tensor, k: Tensor, *rest: Any) -> Gradients | None:
    """Paged keys are left to the reference: any requests may share a page, so no program could own one."""
    return packed(q, k, *rest) if k.dim() == 3 else None
