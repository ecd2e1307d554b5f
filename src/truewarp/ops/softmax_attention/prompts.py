"""Lays packed keys out in pages on a GPU, so that all the continuations of a prompt read one copy of it.

A continuation's row of the page table starts with the prompt's full pages. The prompt's remaining keys,
its tail, are copied to the head of the continuation's own pages:

    prompt         [p p p p][p p p p][p p . .]
    continuation    ^        ^       [p p c c][c c c .]
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from truewarp.ops.gpu import ceil_div
from truewarp.ops.softmax_attention import launch, schedule
from truewarp.ops.softmax_attention.ragged import (
    find_prompt,
    load_channels,
    locate,
    request_span,
    store_channels,
)

_PAGE_SIZE = 64


@triton.jit
def _first_page(request, first_key, PAGE_SIZE: tl.constexpr):
    """Two spare pages for each request hold its ragged end and a prompt's tail, without a prefix sum."""
    return first_key // PAGE_SIZE + 2 * request


@triton.jit
def _copy(
    sources, caches, keys, slots, wanted, HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr
):
    head = tl.program_id(1).to(tl.int64)
    for side in tl.static_range(2):
        source, strides = sources[side]
        rows = source + keys.to(tl.int64) * strides[0] + head * strides[1]
        values = load_channels(rows, strides[2], wanted, DIM, PADDED_DIM)
        store_channels(caches[side] + (slots * HEADS + head) * DIM, values, wanted, DIM)


@triton.jit(
    do_not_specialize=["keys", "requests", "prompts", "table_width"],
    do_not_specialize_on_alignment=["cu_seqlens_k", "cu_prompts"],
)
def paginate_kernel(
    k, v, cu_seqlens_k, cu_prompts, k_cache, v_cache, lengths, page_table,
    k_strides, v_strides, keys, requests, prompts, table_width,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, PAGE_SIZE: tl.constexpr,
):  # fmt: skip
    """A program copies one head of a page's worth of keys. A request's first also does what is left."""
    request, first_key, key_count, first_row = locate(
        tl.program_id(0), cu_seqlens_k, requests, keys, 1, PAGE_SIZE
    )
    if (request < 0) | (request >= requests) | (first_row < 0):
        return
    prompt, _ = find_prompt(request, cu_prompts, prompts, requests)
    prompt_key, borrowed = request_span(prompt, cu_seqlens_k, requests, keys)
    borrowed = tl.where(prompt == request, 0, borrowed)
    full_pages, tail = borrowed // PAGE_SIZE, borrowed % PAGE_SIZE

    own_page, lane = _first_page(request, first_key, PAGE_SIZE), tl.arange(0, PAGE_SIZE)
    sources, caches = ((k, k_strides), (v, v_strides)), (k_cache, v_cache)
    slots, row = own_page.to(tl.int64) * PAGE_SIZE + lane, first_row + lane
    _copy(sources, caches, first_key + row, slots + tail + first_row, row < key_count, HEADS, DIM, PADDED_DIM)
    if first_row == 0:
        _copy(
            sources, caches, prompt_key + borrowed - tail + lane, slots, lane < tail, HEADS, DIM, PADDED_DIM
        )
        if tl.program_id(1) == 0:
            tl.store(lengths + request, borrowed + key_count)
            prompt_page = _first_page(prompt, prompt_key, PAGE_SIZE)
            for start in range(0, table_width, PAGE_SIZE):
                column = start + lane
                pages = tl.where(column < full_pages, prompt_page, own_page - full_pages) + column
                tl.store(
                    page_table + request.to(tl.int64) * table_width + column, pages, column < table_width
                )


def attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, cu_prompts: Tensor,
    *rest: Any,
) -> None:  # fmt: skip
    (keys, heads, dim), requests = k.shape, len(cu_seqlens_k) - 1
    # Offsets that decrease leave pages unwritten, which must not show what the memory held before.
    k_cache, v_cache = k.new_zeros(2, keys // _PAGE_SIZE + 2 * requests + 1, _PAGE_SIZE, heads, dim)
    lengths = k.new_empty(requests, dtype=torch.int32)
    page_table = k.new_empty(requests, ceil_div(keys + 1, _PAGE_SIZE), dtype=torch.int32)
    paginate_kernel[(keys // _PAGE_SIZE + requests + 1, heads)](
        k, v, cu_seqlens_k.contiguous(), cu_prompts.contiguous(), k_cache, v_cache, lengths, page_table,
        k.stride(), v.stride(), keys, requests, len(cu_prompts) - 1, page_table.shape[1],
        heads, dim, schedule.pad_head(dim), _PAGE_SIZE,
    )  # fmt: skip
    launch.attention(q, k_cache, v_cache, cu_seqlens_q, lengths, page_table, *rest)
