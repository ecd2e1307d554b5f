"""A batch is written as `requests`: for each, its number of queries and its number of keys."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from truewarp.ops.softmax_attention import attention, paged_attention, reference
from truewarp.ops.softmax_attention.mask_cases import draw_masks, each_node_as_decoded, window_as_ranges
from truewarp.ops.softmax_attention.reference import _attend as _attend_in_fp32
from truewarp.ops.verification.invariance import in_any_layout, on_any_threads, select
from truewarp.ops.verification.suite import BF16, FP16, FP32, Arguments, Call, Case, Comparisons, Draw, Suite

# Keys on both sides of the first key tiles' ends, and of every segment's.
_EDGES = [end + step for end in (1, 64, 128, 256, 512, 1024, 1536, 2048, 3072, 4096) for step in (-1, 0, 1)]


def _indices(draw: Draw, values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=draw.device)


def _offsets(draw: Draw, lengths: Sequence[int]) -> Tensor:
    return _indices(draw, [0, *itertools.accumulate(lengths)])


def _make_packed(
    draw: Draw,
    requests: Sequence[tuple[int, int]],
    heads: tuple[int, int],
    dim: int,
    prompts: Sequence[int] | None = None,
    **options: Any,
) -> Arguments:
    if prompts is not None:
        options["cu_prompts"] = _indices(draw, prompts)
    queries, keys = [request[0] for request in requests], [request[1] for request in requests]
    return {
        "q": draw.normal(sum(queries), heads[0], dim, scale=2.0),
        "k": draw.normal(sum(keys), heads[1], dim),
        "v": draw.normal(sum(keys), heads[1], dim),
        "cu_seqlens_q": _offsets(draw, queries),
        "cu_seqlens_k": _offsets(draw, keys),
        "return_lse": True,
        **draw_masks(draw, requests, heads[0], **options),
    }


def paginate(draw: Draw, packed: Arguments, page_size: int) -> Arguments:
    """Scatter the keys over shuffled pages. Unused slots, and the page that pads the table, hold NaN."""
    arguments = dict(packed)
    k, v, lengths = arguments.pop("k"), arguments.pop("v"), arguments.pop("cu_seqlens_k").diff()
    counts = -(-lengths // page_size)
    pages = draw.permutation(int(counts.sum()) + 1)
    columns = torch.arange(max(counts.tolist(), default=0) + 1, device=draw.device)
    table = pages[-1].repeat(len(lengths), len(columns))
    table[columns < counts[:, None]] = pages[:-1]

    owners = torch.repeat_interleave(lengths.long())
    positions = torch.arange(len(k), device=draw.device) - (lengths.cumsum(0) - lengths)[owners]
    for name, rows in (("k_cache", k), ("v_cache", v)):
        arguments[name] = draw.poison(len(pages), page_size, *rows.shape[1:])
        arguments[name][table[owners, positions // page_size], positions % page_size] = rows
    return arguments | {"kv_lengths": lengths, "page_table": table.int()}


def _make_paged(draw: Draw, page_size: int = 16, **parameters: Any) -> Arguments:
    return paginate(draw, _make_packed(draw, **parameters), page_size)


def _on_tensor_cores(
    q: Tensor, k: Tensor, v: Tensor, *rest: Any, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Attend within one request as the reference does, but take the log-sum-exp from 16-bit products."""
    out, lse = _attend_in_fp32(q, k, v, *rest, dtype=dtype)
    if not q.is_cuda or q.dtype == torch.float32:
        return out, lse
    # cuBLAS leaves the tensor cores for a thin or ragged product, so both sides are padded to whole tiles.
    rows, keys = (functional.pad(x, (0, 0, 0, 0, 0, -len(x) % 64)) for x in (q, k.to(q.dtype)))
    keys = keys.repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = torch.bmm(rows.transpose(0, 1), keys.permute(1, 2, 0), out_dtype=torch.float32)
    return out, reference.logits(scores[:, : len(q), : len(k)], *rest).logsumexp(-1).T


def _plain(**arguments: Any) -> Any:
    """The reference widens its inputs and so leaves the tensor cores, which sum less exactly."""
    with mock.patch.object(reference, "_attend", _on_tensor_cores):
        return (paged_attention if "page_table" in arguments else attention)(**arguments)


def _paged(call: Call, page_size: int = 16) -> Call:
    return dataclasses.replace(call, suite=_PAGED, arguments=paginate(call.draw, call.arguments, page_size))


def _in_pages_of_any_size(call: Call) -> Comparisons:
    packed = call()
    for page_size in (1, 7, 8, 16, 16, 48, 256):
        yield f"shuffled pages of {page_size}", _paged(call, page_size)(), packed


def _with_any_hints(call: Call) -> Comparisons:
    unhinted = call()
    for queries, keys in ((1, 1), (1, 1 << 20), (1 << 20, 300), (len(call["q"]), 5000)):
        yield f"hints of {queries} and {keys}", call(max_seqlen_q=queries, max_seqlen_k=keys), unhinted


def _with_or_without_lse(call: Call) -> Comparisons:
    yield "no log-sum-exp", call(return_lse=False), call()[:1]


def _shared_or_not(call: Call) -> Comparisons:
    k, v, offsets = reference.repeat_prompts(call["k"], call["v"], call["cu_seqlens_k"], call["cu_prompts"])
    yield (
        "a copy of the prompt for each continuation",
        call(),
        call(k=k, v=v, cu_seqlens_k=offsets, cu_prompts=None),
    )


def _spans(call: Call, spans: Sequence[tuple[int, int, int, int]]) -> tuple[Call, Tensor]:
    """Return a paged call on (request, first row of q, rows, keys) spans, and its rows in `call`."""
    requests, starts, counts, keys = zip(*spans, strict=True)
    rows = [row for start, count in zip(starts, counts, strict=True) for row in range(start, start + count)]
    chosen = _indices(call.draw, rows).long()
    return call.map(lambda rows: rows[chosen], ("q", "key_ranges", "parents")).replace(
        cu_seqlens_q=_offsets(call.draw, counts),
        kv_lengths=_indices(call.draw, keys),
        page_table=call["page_table"][list(requests)],
        max_seqlen_q=max(counts),
        max_seqlen_k=max(keys),
    ), chosen


def _among_any_requests(call: Call) -> Comparisons:
    whole, offsets, lengths = call(), call["cu_seqlens_q"].tolist(), call["kv_lengths"].tolist()
    spans = [(i, offsets[i], offsets[i + 1] - offsets[i], keys) for i, keys in enumerate(lengths)]
    batches = {f"request {span[0]} alone": [span] for span in spans[:12]}
    batches |= {f"the first {count} requests": spans[:count] for count in (2, 17, 65) if count < len(spans)}
    for varied, batch in (batches | {"reversed requests": spans[::-1]}).items():
        part, rows = _spans(call, batch)
        yield varied, part(), select(whole, rows)


def _in_prefill_or_decode(call: Call) -> Comparisons:
    """Take the tokens of one packed prompt through the paged cache, singly and in chunks."""
    prefill, paged, length = call(), _paged(call), len(call["q"])
    edges = [position for position in [*_EDGES, length - 1] if position < length]

    def chunks(ends: Sequence[int], size: int) -> list[tuple[int, int, int, int]]:
        return [(0, max(end - size, 0), min(size, end), end) for end in ends]

    batches = {f"decoding position {position} alone": chunks([position + 1], 1) for position in edges}
    batches["decoding at every edge"] = chunks([position + 1 for position in edges], 1)
    batches["decoding 300 requests"] = chunks([1 + index * 37 % length for index in range(300)], 1)
    for size in (3, 20, 255):
        ends = [min(position + size // 2 + 1, length) for position in edges[1::3]]
        batches[f"chunks of {size} across the edges"] = chunks(ends, size)
        batches[f"the last chunk of {size} alone"] = chunks([length], size)
    batches["a long chunk among decodes"] = chunks([length], length // 2) + batches["decoding at every edge"]
    for varied, spans in batches.items():
        part, rows = _spans(paged, spans)
        yield varied, part(), select(prefill, rows)


# Most cases share one of these, since each head size, group and dtype is another Triton kernel.
_USUAL: dict[str, Any] = {"heads": (8, 2), "dim": 128, "gpu_dtypes": BF16}
_THREES: dict[str, Any] = {"heads": (6, 2), "dim": 64, "gpu_dtypes": FP16}
_SEVENS: dict[str, Any] = {"heads": (7, 1), "dim": 80, "gpu_dtypes": BF16}
_UNGROUPED: dict[str, Any] = {"heads": (2, 2), "dim": 256, "gpu_dtypes": BF16}
_FP32: dict[str, Any] = {"heads": (4, 1), "dim": 64, "dtypes": FP32}

_PROMPTS = [(1, 1), (70, 70), (0, 0), (33, 33), (131, 131)]
_MIXED = [(1, 300), (37, 37), (0, 20), (1, 257), (45, 530), (1, 1), (5, 256)]
_DECODES = [(1, keys) for keys in (1, 17, 255, 256, 257, 513, 1100)]
_KEYLESS = [(3, 0), (40, 9), (70, 70), (1, 0)]
# Enough for a GPU's blocks to take several items each.
_SHORT_CROWD = [(1, 1 + index * 53 % 200) for index in range(70)] + [(0, 0), (2, 1300)]
_CROWD = [(1 if index % 9 else 23, 23 + index * 61 % 1300) for index in range(140)]
# Prompts that end inside a page, at the end of one and before any key, between requests that stand alone.
_CONTINUED: dict[str, Any] = {
    "requests": [(n, n) for n in (3, 4, 70, 60, 0, 1, 64, 9, 0, 5, 2)],
    "prompts": [2, 6, 8, 10],
}
# A prompt without queries, and continuations with fewer queries than keys of their own, and with more.
_UNEVEN: dict[str, Any] = {"requests": [(0, 150), (5, 20), (40, 3), (160, 0)], "prompts": [0, 4]}
_SAMPLED: dict[str, Any] = {
    "requests": [(n, n) for n in (1000, 300, 24, 25, 130, 255, 1, 200)],
    "prompts": [0, 5, 8],
}


def _prompt(name: str, length: int, *more: Any, **parameters: Any) -> Case:
    return Case(name, _in_prefill_or_decode, *more, small=False, requests=[(length, length)], **parameters)


_PACKED_CASES = [
    Case("prompts", typical=True, requests=_PROMPTS, **_USUAL),
    Case("mixed", _in_pages_of_any_size, _with_any_hints, _with_or_without_lse, requests=_MIXED, **_USUAL),
    Case("groups of 3", in_any_layout, requests=_PROMPTS, **_THREES),
    Case("groups of 7", requests=_PROMPTS, **_SEVENS),
    Case("ungrouped", requests=_PROMPTS, **_UNGROUPED),
    Case("non-causal", requests=_MIXED + _KEYLESS, causal=False, **_THREES),
    Case("queries that see no key", requests=_KEYLESS, **_USUAL),
    Case("sharp scores", requests=_MIXED, scale=1.5, **_USUAL),
    Case("shared prompts", _shared_or_not, _with_any_hints, typical=True, **_CONTINUED, **_USUAL),
    Case("uneven continuations", _shared_or_not, **_UNEVEN, **_USUAL),
    Case("non-causal continuations", _shared_or_not, in_any_layout, causal=False, **_UNEVEN, **_THREES),
    Case(
        "long shared prompts", _shared_or_not, _with_any_hints, small=False, **_SAMPLED, **_USUAL, dtypes=BF16
    ),
    _prompt("a long prompt", 4200, _with_any_hints, **_USUAL, dtypes=()),
    _prompt("four segments", 2100, on_any_threads, heads=(2, 1), dim=64, gpu_dtypes=()),
    _prompt("a prompt in groups of 3", 1100, **_THREES, dtypes=FP16),
    _prompt("a prompt in groups of 7", 600, **_SEVENS, dtypes=BF16),
    _prompt("a prompt with small heads", 600, heads=(40, 1), dim=40, dtypes=(), gpu_dtypes=BF16),
    _prompt("an fp16 prompt", 1100, in_any_layout, heads=(8, 2), dim=128, dtypes=(), gpu_dtypes=FP16),
    _prompt("an ungrouped prompt", 600, **_UNGROUPED, dtypes=BF16),
    _prompt("an fp32 prompt", 600, **_FP32),
]
_PAGED_CASES = [
    Case("mixed", _among_any_requests, _with_any_hints, typical=True, requests=_MIXED, **_USUAL),
    Case("decode", _among_any_requests, _with_any_hints, typical=True, requests=_DECODES, **_USUAL),
    Case("pages of 1", requests=_MIXED, page_size=1, **_USUAL),
    Case("pages of 7", in_any_layout, requests=_DECODES, page_size=7, **_THREES),
    Case("groups of 7", requests=_DECODES, **_SEVENS),
    Case("ungrouped", requests=_DECODES, **_UNGROUPED),
    Case("non-causal", _with_any_hints, requests=[(3, 600), (1, 0), (2, 1)], causal=False, **_THREES),
    Case("queries that see no key", requests=[(3, 0), (4, 2), (1, 0), (1, 300)], **_USUAL),
    Case("a chunk after a long history", requests=[(70, 2200), (1, 40)], **_USUAL),
    Case("many short requests", _with_any_hints, requests=_SHORT_CROWD, dtypes=(), **_USUAL),
    Case("many requests", _among_any_requests, on_any_threads, small=False, requests=_CROWD, **_THREES),
]

# The plain cases cover the dtypes, so each of these takes one.
_BF16_MASKED: dict[str, Any] = {**_USUAL, "dtypes": BF16}
_FP16_MASKED: dict[str, Any] = {**_THREES, "dtypes": FP16}
_ALL_MASKS: dict[str, Any] = {"window": 200, "soft_cap": 4.0, "sinks": True, "ranges": "scattered"}
# Prefixes that are empty, and that end just before the end of a tile or of a segment, or right at it.
_TREES = [(9, 9), (12, 135), (0, 40), (1, 1), (14, 267), (5, 261)]
_LONG_TREES = [
    (nodes, prefix + nodes) for nodes, prefix in ((40, 505), (7, 1022), (33, 2040), (3, 3071), (300, 0))
]

_MASKED_CASES = [
    Case("a few queries", typical=True, requests=[(9, 400), (12, 12)], **_ALL_MASKS, **_FP16_MASKED),
    Case("window", window_as_ranges, _with_any_hints, requests=_MIXED, window=100, **_BF16_MASKED),
    Case("window of 3", requests=_PROMPTS + _KEYLESS, window=3, **_BF16_MASKED),
    Case("soft cap", requests=_MIXED, soft_cap=50.0, **_BF16_MASKED),
    Case("sinks", requests=_MIXED + _KEYLESS, sinks=True, **_BF16_MASKED),
    Case("ranges", requests=_MIXED + _KEYLESS, ranges="scattered", causal=False, **_FP16_MASKED),
    Case("all masks", in_any_layout, requests=_MIXED, **_ALL_MASKS, **_FP16_MASKED),
    Case("shared prompts", _shared_or_not, window=50, **_CONTINUED, **_BF16_MASKED),
    Case("trees", each_node_as_decoded, _in_pages_of_any_size, requests=_TREES, trees=True, **_FP16_MASKED),
    Case(
        "trees under a window", each_node_as_decoded, requests=_TREES, trees=True, window=4, soft_cap=4.0,
        sinks=True, **_BF16_MASKED,
    ),
    Case(
        "long trees", each_node_as_decoded, _with_any_hints, _in_pages_of_any_size, small=False,
        requests=_LONG_TREES, trees=True, dtypes=(), **_USUAL,
    ),
    _prompt("a long window", 4200, _with_any_hints, window=1024, dtypes=(), **_USUAL),
    _prompt(
        "a short window", 1100, on_any_threads, window=300, sinks=True, heads=(2, 1), dim=64, dtypes=BF16,
        gpu_dtypes=(),
    ),
    _prompt("documents", 1100, ranges="documents", dtypes=(), **_THREES),
    _prompt("a prompt under all masks", 1100, **_ALL_MASKS, dtypes=(), **_THREES),
    _prompt("a cap on large heads", 600, window=300, soft_cap=50.0, dtypes=(), **_UNGROUPED),
]  # fmt: skip
_MASKED_PAGED_CASES = [
    Case(
        "trees", _among_any_requests, typical=True, requests=_TREES, trees=True, page_size=7, **_FP16_MASKED
    ),
    Case("window", _among_any_requests, _with_any_hints, requests=_DECODES, window=300, **_BF16_MASKED),
    Case("all masks", _with_any_hints, requests=_SHORT_CROWD, **_ALL_MASKS, dtypes=(), **_THREES),
    Case("many requests", _among_any_requests, small=False, requests=_CROWD, window=300, dtypes=(), **_USUAL),
]

_SHARED: dict[str, Any] = {"empty": {"requests": []}, "plain": _plain}
_PAGED = Suite(paged_attention, _make_paged, _PAGED_CASES, **_SHARED)
SUITES = [
    Suite(attention, _make_packed, _PACKED_CASES, **_SHARED),
    _PAGED,
    Suite(attention, _make_packed, _MASKED_CASES, label="masked_attention", **_SHARED),
    Suite(paged_attention, _make_paged, _MASKED_PAGED_CASES, label="masked_paged_attention", **_SHARED),
]
