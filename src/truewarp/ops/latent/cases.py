"""A batch is written as `requests`: for each, its number of queries and its number of keys."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from truewarp.ops.dispatch import use_reference
from truewarp.ops.latent import latent_attention, reference, write_latent
from truewarp.ops.latent.reference import CACHE_WIDTH, LATENT_WIDTH, ROTARY_WIDTH
from truewarp.ops.latent.reference import products as _products_in_fp32
from truewarp.ops.latent.rope_write_cases import SUITE as _ROPE_WRITE
from truewarp.ops.quantization import dequantize, quantize
from truewarp.ops.verification.invariance import in_any_layout, select
from truewarp.ops.verification.suite import BF16, FP16, Arguments, Call, Case, Comparisons, Draw, Suite
from truewarp.ops.verification.views import LAYOUTS, map_tensors, tensors_in

# Keys on both sides of the first key tiles' ends, and of either kernel's segments'.
_EDGES = [
    end + step for end in (1, 16, 64, 256, 512, 1024, 1536, 2048, 3072, 4096, 8192) for step in (-1, 0, 1)
]


def _indices(draw: Draw, values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=draw.device)


def _paginate(draw: Draw, lengths: Tensor, page_size: int) -> Arguments:
    """Draw keys in shuffled pages. Unused slots, and the page that pads the table, hold NaN."""
    counts = -(-lengths // page_size)
    pages = draw.permutation(int(counts.sum()) + 1)
    columns = torch.arange(max(counts.tolist(), default=0) + 1, device=draw.device)
    table = pages[-1].repeat(len(lengths), len(columns))
    table[columns < counts[:, None]] = pages[:-1]
    cache = draw.normal(len(pages), page_size, CACHE_WIDTH)
    unused = torch.ones_like(cache[..., :1], dtype=torch.bool)
    unused.view(-1)[_slots(table, lengths, page_size)] = False
    cache.masked_fill_(unused, torch.nan)
    return {"cache": cache, "page_table": table.int()}


def _slots(table: Tensor, lengths: Tensor, page_size: int) -> Tensor:
    slots = (table[:, :, None] * page_size + torch.arange(page_size, device=table.device)).flatten(1)
    return slots[torch.arange(slots.shape[1], device=table.device) < lengths[:, None]]


def _make(
    draw: Draw,
    requests: Sequence[tuple[int, int]],
    heads: int = 16,
    page_size: int = 16,
    format: str | None = None,
    block: int = 0,
    **options: Any,
) -> Arguments:
    queries, keys = [request[0] for request in requests], [request[1] for request in requests]
    paged = _paginate(draw, _indices(draw, keys), page_size)
    if format:
        with use_reference():
            paged["cache"] = quantize(paged["cache"], format, block=(1, block))
    return {
        "q": draw.normal(sum(queries), heads, CACHE_WIDTH),
        **paged,
        "cu_seqlens_q": _indices(draw, [0, *itertools.accumulate(queries)]),
        "kv_lengths": _indices(draw, keys),
        "scale": 192**-0.5,
        "return_lse": True,
        **options,
    }


def _on_tensor_cores(q: Tensor, history: Tensor) -> Tensor:
    if not q.is_cuda:
        return _products_in_fp32(q, history)
    # cuBLAS leaves the tensor cores for a thin or ragged product, so both sides are padded to whole tiles.
    rows, keys = (functional.pad(x, (0, 0, 0, -len(x) % 64)) for x in (q.flatten(0, 1), history))
    scores = torch.mm(rows, keys.T, out_dtype=torch.float32)[: q.shape[0] * q.shape[1], : len(history)]
    return scores.unflatten(0, q.shape[:2])


def _plain(**arguments: Any) -> Any:
    """The reference widens its inputs and so leaves the tensor cores, which sum less exactly."""
    with mock.patch.object(reference, "products", _on_tensor_cores):
        return latent_attention(**arguments)


def _in_pages_of_any_size(call: Call) -> Comparisons:
    usual, cache, lengths = call(), call["cache"], call["kv_lengths"]
    rows = cache.flatten(0, 1)[_slots(call["page_table"], lengths, cache.shape[1])]
    for page_size in (1, 7, 16, 48, 64, 256):
        paged = _paginate(call.draw, lengths, page_size)
        paged["cache"].flatten(0, 1)[_slots(paged["page_table"], lengths, page_size)] = rows
        yield f"shuffled pages of {page_size}", call(**paged), usual


def _with_any_options(call: Call) -> Comparisons:
    usual = call()
    for keys in (1, 1100, 1 << 20):
        yield f"a hint of {keys}", call(max_seqlen_k=keys), usual
    yield "no log-sum-exp", call(return_lse=False), usual[:1]


def _as_dequantized(call: Call) -> Comparisons:
    with use_reference():
        cache = dequantize(call["cache"])
    yield "the dequantized cache", call(), call(cache=cache)


def _with_any_heads(call: Call) -> Comparisons:
    """As tensor-parallel ranks would have them. The reference, which a CPU runs, makes no promise."""
    if call["q"].is_cuda:
        whole = call()
        for heads in (slice(16, 32), slice(5, 6), slice(8, 80)):
            yield f"heads {heads}", call(q=call["q"][:, heads]), [output[:, heads] for output in whole]


def _in_batches(call: Call, batches: dict[str, list[tuple[int, int, int, int]]]) -> Comparisons:
    """A batch is a list of (request, first row of q, rows, keys)."""
    if not call["q"].is_cuda:
        return
    whole = call()
    for varied, spans in batches.items():
        requests, _, counts, keys = zip(*spans, strict=True)
        rows = _indices(call.draw, [start + row for _, start, count, _ in spans for row in range(count)])
        part = call(
            q=call["q"][rows],
            cu_seqlens_q=_indices(call.draw, [0, *itertools.accumulate(counts)]),
            kv_lengths=_indices(call.draw, keys),
            page_table=call["page_table"][list(requests)],
        )
        yield varied, part, select(whole, rows)


def _among_any_requests(call: Call) -> Comparisons:
    offsets, lengths = call["cu_seqlens_q"].tolist(), call["kv_lengths"].tolist()
    spans = [(i, offsets[i], offsets[i + 1] - offsets[i], keys) for i, keys in enumerate(lengths)]
    batches = {f"request {span[0]} alone": [span] for span in spans[:12]}
    batches |= {f"the first {count} requests": spans[:count] for count in (2, 17, 65) if count < len(spans)}
    return _in_batches(call, batches | {"reversed requests": spans[::-1]})


def _in_prefill_or_decode(call: Call) -> Comparisons:
    """Take the queries of one request singly and in chunks."""
    length = int(call["kv_lengths"][0])
    past = length - len(call["q"])
    edges = [position for position in [*_EDGES, length - 1] if past <= position < length]

    def chunks(ends: Sequence[int], size: int) -> list[tuple[int, int, int, int]]:
        return [(0, max(end - past - size, 0), min(size, end - past), end) for end in ends]

    batches = {f"decoding position {position} alone": chunks([position + 1], 1) for position in edges}
    for count in (20, 70, 300):
        ends = [length - index * 37 % (length - past) for index in range(count)]
        batches[f"decoding {count} requests"] = chunks(ends, 1)
    for size in (2, 5, 255):
        ends = [min(position + size // 2 + 1, length) for position in edges[::-3]]
        batches[f"chunks of {size} across the edges"] = chunks(ends, size)
        batches[f"the last chunk of {size} alone"] = chunks([length], size)
    batches["a long chunk among decodes"] = chunks([length], 200) + batches["decoding 20 requests"]
    return _in_batches(call, batches)


_MIXED = [(1, 300), (9, 9), (0, 20), (1, 65), (6, 130), (1, 1), (3, 1100)]
_DECODES = [(1, keys) for keys in (1, 17, 64, 511, 513, 1024, 2100)]
_KEYLESS = [(3, 0), (12, 5), (1, 0), (2, 70)]
_CROWD = [(1 if index % 9 else 5, 5 + index * 197 % 2900) for index in range(150)]


def _case(name: str, *invariances: Any, dtypes: Sequence[torch.dtype] = BF16, **parameters: Any) -> Case:
    """A CPU would only compare its reference with itself, so it is spared the large cases."""
    on_cpu = dtypes if parameters.get("small", True) else ()
    return Case(name, *invariances, dtypes=on_cpu, gpu_dtypes=dtypes, **parameters)


_ATTENTION_CASES = [
    _case(
        "mixed", _among_any_requests, _with_any_options, _in_pages_of_any_size, typical=True, requests=_MIXED
    ),
    _case("decode", _among_any_requests, _with_any_options, _with_any_heads, requests=_DECODES, heads=128),
    _case("five heads", in_any_layout, requests=_MIXED, heads=5, page_size=7, dtypes=FP16),
    _case("queries that see no key", requests=_KEYLESS, dtypes=FP16),
    _case("non-causal", requests=[*_KEYLESS, (5, 600)], causal=False, dtypes=FP16),
    _case("sharp scores", requests=_MIXED, scale=1.5),
    _case(
        "a long prompt", _in_prefill_or_decode, _in_pages_of_any_size, small=False, requests=[(4200, 4200)]
    ),
    _case("a long history", _in_prefill_or_decode, small=False, requests=[(300, 8300)], heads=128),
    _case("many requests", _among_any_requests, _with_any_heads, small=False, requests=_CROWD, heads=128),
]
_QUANTIZED_CASES = [
    _case("fp8", _as_dequantized, _among_any_requests, typical=True, requests=_MIXED, format="fp8"),
    _case("int8", _as_dequantized, requests=_DECODES, format="int8", block=64, page_size=7),
    _case(
        "fp8 in blocks",
        _as_dequantized,
        in_any_layout,
        requests=_KEYLESS,
        format="fp8",
        block=128,
        dtypes=FP16,
    ),
    _case("int8 by token", _as_dequantized, requests=_MIXED, format="int8", dtypes=FP16),
    _case("a prompt in fp8", _in_prefill_or_decode, small=False, requests=[(2100, 2100)], format="fp8"),
]


def _make_write(draw: Draw, rows: int, page_size: int = 16, stray: int = 0) -> Arguments:
    """The tokens are scattered over twice as many slots, and `stray` more on each side of the cache."""
    pages = 2 * rows // page_size + 1
    return {
        "latent": draw.normal(rows, LATENT_WIDTH),
        "rotary": draw.normal(rows, ROTARY_WIDTH, scale=4.0),
        "cache": draw.poison(pages, page_size, CACHE_WIDTH),
        "slots": draw.permutation(pages * page_size + 2 * stray)[:rows] - stray,
    }


def _as_quantized_afterwards(call: Call) -> Comparisons:
    (written,) = call()
    for format, block in itertools.product(("int8", "fp8"), (0, 64, 128)):
        with use_reference():
            cache, expected = (quantize(rows, format, block=(1, block)) for rows in (call["cache"], written))
        for layout in (torch.clone, *LAYOUTS):
            filled = map_tensors(layout, cache)
            call.replace(cache=filled).invoke()
            yield (
                f"{format} in blocks of {block}, {layout.__name__}",
                tensors_in(filled),
                tensors_in(expected),
            )


_WRITE_CASES = [
    Case("scattered", in_any_layout, typical=True, rows=37, dtypes=BF16),
    Case("stray slots", _as_quantized_afterwards, rows=37, page_size=7, stray=9, dtypes=(*BF16, *FP16)),
    Case("many rows", _as_quantized_afterwards, small=False, rows=3000, dtypes=(), gpu_dtypes=BF16),
]
_SUITE = Suite(latent_attention, _make, _ATTENTION_CASES, empty={"requests": []}, plain=_plain)
SUITES = [
    _SUITE,
    dataclasses.replace(
        _SUITE, cases=_QUANTIZED_CASES, label="quantized_latent_attention", differentiable=False
    ),
    Suite(write_latent, _make_write, _WRITE_CASES, writes=("cache",)),
    _ROPE_WRITE,
]
