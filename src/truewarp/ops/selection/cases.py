"""A batch of attention is written as `requests`: for each, its number of queries and its number of keys."""

import itertools
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from truewarp.ops.latent import latent_attention
from truewarp.ops.latent.reference import CACHE_WIDTH
from truewarp.ops.quantization import dequantize, quantize
from truewarp.ops.selection import reference, sparse_attention, top_k
from truewarp.ops.selection.reference import products as _products_in_fp32
from truewarp.ops.softmax_attention import paged_attention
from truewarp.ops.softmax_attention.cases import paginate
from truewarp.ops.verification.invariance import in_any_batch, in_any_layout, select
from truewarp.ops.verification.suite import BF16, FP16, FP32, Arguments, Call, Case, Comparisons, Draw, Suite
from truewarp.ops.verification.views import tensors_in


def _make_scores(
    draw: Draw, rows: int, width: int, k: int, ragged: bool = True, pattern: str = "normal"
) -> Arguments:
    scores, columns = draw.normal(rows, width), torch.arange(width, device=draw.device)
    if pattern == "ties":
        scores.round_()  # This leaves both 0 and -0.
    elif pattern == "equal":
        scores.fill_(-3)
    elif pattern == "rising":
        scores = scores.sort().values
    elif pattern == "bursts":
        scores += 6 * (draw.integers(0, 40, rows, width // 64 + 1) == 0)[:, columns // 64]
    elif pattern == "holes":
        kinds = draw.integers(0, 4, rows, width)
        scores.masked_fill_(kinds == 0, -torch.inf).masked_fill_(kinds == 1, torch.nan)
        scores[0], scores[1], scores[2, 5::100] = -torch.inf, torch.nan, torch.inf
        scores[3, ::2] = torch.finfo(scores.dtype).min
    if not ragged:
        return {"scores": scores, "k": k}
    lengths = draw.integers(0, width + 1, rows)
    edges = [width, width + 9, 2**40, width - 1, k + 1, k, k - 1, 1, 0, -5][:rows]
    lengths[: len(edges)] = lengths.new_tensor(edges)
    return {"scores": scores.masked_fill_(columns >= lengths[:, None], torch.inf), "k": k, "lengths": lengths}


_PATTERNS = ("normal", "ties", "equal", "rising", "bursts", "holes")
_GPU_ONLY: dict[str, Any] = {"small": False, "dtypes": (), "gpu_dtypes": BF16 + FP32}
_TOP_K_CASES = [
    Case("views", in_any_layout, in_any_batch, typical=True, rows=19, width=203, k=40),
    Case("whole rows", rows=5, width=1024, k=1, ragged=False),
    Case("rows shorter than k", rows=11, width=37, k=300),
    Case("no columns", rows=3, width=0, k=4, dtypes=FP32),
    *(
        Case(name, rows=11, width=2500, k=200, pattern=name, dtypes=FP32, gpu_dtypes=BF16 + FP32)
        for name in _PATTERNS
    ),
    Case("a cluster", in_any_layout, rows=5, width=40_009, k=2048, dtypes=(), gpu_dtypes=FP16),
    *(
        Case(f"long and {name}", in_any_batch, rows=70, width=131_075, k=2048, pattern=name, **_GPU_ONLY)
        for name in _PATTERNS
    ),
    Case("many rows", in_any_batch, rows=2100, width=9001, k=2048, **_GPU_ONLY),
    Case("a large k", rows=12, width=100_003, k=30_000, **_GPU_ONLY),
    Case("very long", rows=12, width=3_000_001, k=2048, **_GPU_ONLY),
]


def _offsets(draw: Draw, lengths: Sequence[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=draw.device)


def _make_sparse(
    draw: Draw,
    requests: Sequence[tuple[int, int]],
    choices: int,
    heads: tuple[int, int] = (6, 2),
    dim: int = 32,
    page_size: int = 16,
    by_head: bool = False,
    **options: Any,
) -> Arguments:
    """The choices come in no order. Some are -1, and some lie in the future or past the end."""
    queries, keys = [request[0] for request in requests], [request[1] for request in requests]
    packed = {name: draw.normal(sum(keys), heads[1], dim) for name in "kv"}
    arguments = paginate(draw, packed | {"cu_seqlens_k": _offsets(draw, keys)}, page_size)
    if dim == CACHE_WIDTH:
        arguments |= {"k_cache": arguments["k_cache"][:, :, 0], "v_cache": None, "scale": 192**-0.5}
    lists = (heads[1],) if by_head else ()
    chosen = torch.empty(sum(queries), *lists, choices, dtype=torch.int32, device=draw.device)
    for own, count in zip(chosen.split(queries), keys, strict=True):
        candidates = max(count // options.get("block", 1) + 3, choices)
        own.copy_(draw.integers(0, 2**40, len(own), *lists, candidates).argsort()[..., :choices] - 1)
    return arguments | {
        "q": draw.normal(sum(queries), heads[0], dim, scale=2.0),
        "cu_seqlens_q": _offsets(draw, queries),
        "chosen": chosen,
        "return_lse": True,
        **options,
    }


def _on_tensor_cores(q: Tensor, keys: Tensor) -> Tensor:
    if not q.is_cuda or q.dtype == torch.float32 or q.requires_grad:
        return _products_in_fp32(q, keys)
    # cuBLAS leaves the tensor cores for a thin or ragged product, so both sides are padded to whole tiles.
    left, right = (functional.pad(x, (0, 0, 0, -x.shape[1] % 64)).contiguous() for x in (q, keys))
    return torch.bmm(left, right.mT, out_dtype=torch.float32)[:, : q.shape[1], : keys.shape[1]]


def _plain(**arguments: Any) -> Any:
    """The reference widens its inputs and so leaves the tensor cores, which sum less exactly."""
    with mock.patch.object(reference, "products", _on_tensor_cores):
        return sparse_attention(**arguments)


def _caches(call: Call) -> dict[str, Tensor]:
    return {name: call[name] for name in ("k_cache", "v_cache") if call[name] is not None}


def _as_dense_when_all_are_chosen(call: Call) -> Comparisons:
    dense = {name: value for name, value in call.arguments.items() if name not in ("chosen", "block")}
    if call["v_cache"] is None:
        dense["cache"], _ = dense.pop("k_cache"), dense.pop("v_cache")
    expected = tensors_in((latent_attention if "cache" in dense else paged_attention)(**dense))
    for block in (1, 24, 128):
        every = torch.arange(int(call["kv_lengths"].max()) // block + 2, device=call.draw.device)
        yield (
            f"all blocks of {block}",
            call(chosen=every.expand(*call["chosen"].shape[:-1], -1), block=block),
            expected,
        )


def _wherever_the_gaps_are(call: Call) -> Comparisons:
    chosen = call["chosen"].long()
    gaps = call.draw.choice([-1, -(2**32) + 1, 2**32 + 1, 2**63 - 1], chosen.shape[-1]).expand_as(chosen)
    yield "a gap before each choice", call(chosen=torch.stack([gaps, chosen], -1).flatten(-2)), call()


def _in_pages_of_any_size(call: Call) -> Comparisons:
    usual, table = call(), call["page_table"]
    for page_size in (1, 7, 48, 256):
        width = -(-table.shape[1] * call["k_cache"].shape[1] // page_size)
        order, changed = call.draw.permutation(len(table) * width), {}
        for name, cache in _caches(call).items():
            rows = cache.new_full((len(table), width * page_size, *cache.shape[2:]), torch.nan)
            rows[:, : table.shape[1] * cache.shape[1]] = cache[table].flatten(1, 2)
            changed[name] = rows.view(-1, page_size, *cache.shape[2:])[order]
        yield f"pages of {page_size}", call(**changed, page_table=order.argsort().view(-1, width)), usual


def _one_query_at_a_time(call: Call) -> Comparisons:
    whole, offsets = call(), call["cu_seqlens_q"].tolist()
    for request, (start, end) in list(enumerate(itertools.pairwise(offsets)))[:12]:
        for token in sorted({start, end - 1}) if end > start else ():
            rows, own = slice(token, token + 1), slice(request, request + 1)
            later = (end - 1 - token) * call.arguments.get("causal", True)
            alone = call(
                q=call["q"][rows],
                chosen=call["chosen"][rows],
                cu_seqlens_q=_offsets(call.draw, [1]),
                kv_lengths=call["kv_lengths"][own] - later,
                page_table=call["page_table"][own],
            )
            yield f"token {token} alone", alone, select(whole, rows)


def _as_dequantized(call: Call) -> Comparisons:
    latent = call["v_cache"] is None
    for format, block in (("fp8", 64), ("int8", 0)) if latent else (("fp8", 0), ("uint4", 0)):
        coded = {
            name: quantize(x.nan_to_num(), format, block=(1, block)) for name, x in _caches(call).items()
        }
        yield format, call(**coded), call(**{name: dequantize(x) for name, x in coded.items()})


_SAME_BITS = (
    _as_dense_when_all_are_chosen,
    _wherever_the_gaps_are,
    _in_pages_of_any_size,
    _one_query_at_a_time,
)
_SHORT = [(1, 70), (5, 33), (0, 9), (3, 0), (6, 4), (1, 1), (2, 150)]
_LONG = [(1, 9000), (3, 4097), (140, 2100), (1, 127), (2, 0), (1, 20_000)]
_ONE: dict[str, Any] = {"dtypes": BF16}
_LARGE: dict[str, Any] = {"small": False, "dtypes": (), "gpu_dtypes": BF16, "requests": _LONG}
_QWEN: dict[str, Any] = {"heads": (32, 8), "dim": 128, **_LARGE}
_LATENT: dict[str, Any] = {"heads": (16, 1), "dim": CACHE_WIDTH}
_SPARSE_CASES = [
    Case(
        "tokens",
        in_any_layout,
        *_SAME_BITS,
        typical=True,
        requests=_SHORT,
        choices=20,
        gpu_dtypes=BF16 + FP16,
    ),
    Case(
        "tokens by head",
        in_any_layout,
        _as_dequantized,
        requests=_SHORT,
        choices=20,
        by_head=True,
        dim=64,
        **_ONE,
    ),
    Case(
        "blocks by head",
        in_any_layout,
        *_SAME_BITS,
        requests=_SHORT,
        choices=3,
        block=32,
        by_head=True,
        **_ONE,
    ),
    Case("not causal", _one_query_at_a_time, requests=_SHORT, choices=5, block=6, causal=False, **_ONE),
    Case("no choices", requests=_SHORT, choices=0, **_ONE),
    Case("latent", in_any_layout, _as_dequantized, requests=_SHORT, choices=20, **_LATENT, **_ONE),
    Case("many tokens", *_SAME_BITS, _as_dequantized, choices=2048, **_QWEN),
    Case("many tokens by head", *_SAME_BITS, choices=1500, by_head=True, **_QWEN),
    Case("many blocks by head", *_SAME_BITS, _as_dequantized, choices=16, block=128, by_head=True, **_QWEN),
    Case("many latent tokens", *_SAME_BITS, _as_dequantized, choices=2048, **_LATENT, **_LARGE),
]
SUITES = [
    Suite(top_k, _make_scores, _TOP_K_CASES, per_row=("scores", "lengths"), differentiable=False),
    Suite(sparse_attention, _make_sparse, _SPARSE_CASES, empty={"requests": []}, plain=_plain),
]
