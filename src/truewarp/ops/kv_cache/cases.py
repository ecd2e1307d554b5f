from operator import itemgetter
from typing import Any

import torch

from truewarp.ops.kv_cache import rope_write_kv, write_kv
from truewarp.ops.normalization import rms_norm
from truewarp.ops.rotary import rope, rope_table
from truewarp.ops.softmax_attention.quantized import cases as attention_cases
from truewarp.ops.verification.invariance import in_any_layout, on_any_threads
from truewarp.ops.verification.suite import Arguments, Call, Case, Comparisons, Draw, Suite


def _make(draw: Draw, rows: int, heads: int, dim: int, page_size: int = 16, stray: int = 0) -> Arguments:
    """The tokens are scattered over twice as many slots, and `stray` more on each side of the cache."""
    pages = 2 * rows // page_size + 1
    return {
        "k": draw.normal(rows, heads, dim),
        "v": draw.normal(rows, heads, dim),
        "k_cache": draw.poison(pages, page_size, heads, dim),
        "v_cache": draw.poison(pages, page_size, heads, dim),
        "slots": draw.permutation(pages * page_size + 2 * stray)[:rows] - stray,
    }


def _make_fused(
    draw: Draw,
    rows: int,
    dim: int,
    heads: tuple[int, int] = (3, 1),
    rotary: int | None = None,
    context: int = 1000,
    stray: int = 0,
    normed: bool = True,
    per_head: bool = False,
    **options: Any,
) -> Arguments:
    weights = tuple(draw.normal(count, dim) if per_head else draw.normal(dim) for count in heads)
    return {
        "q": draw.normal(rows, heads[0], dim),
        **_make(draw, rows, heads[1], dim, stray=stray),
        "positions": draw.integers(-stray, context + stray, rows),
        "cos_sin": rope_table(context, rotary or dim, device=draw.device),
        "norm_weights": weights if normed else None,
        **options,
    }


def _in_any_chunks(call: Call) -> Comparisons:
    whole, total = call(), len(call["slots"])
    for size in (17, 255):
        shared = call.fresh()
        chunks = [
            shared.map(itemgetter(slice(start, start + size)), ("q", "k", "v", "positions", "slots")).invoke()
            for start in range(0, total, size)
        ]
        returned = [torch.cat(parts) for parts in zip(*(chunk[:-2] for chunk in chunks), strict=True)]
        yield f"chunks of {size}", (*returned, shared["k_cache"], shared["v_cache"]), whole


def _fused_or_not(call: Call) -> Comparisons:
    steps = call.fresh()
    q, k, k_cache, v_cache = (steps[name] for name in ("q", "k", "k_cache", "v_cache"))
    if call["norm_weights"]:
        q, k = rms_norm((q, k), call["norm_weights"], call.arguments.get("eps", 1e-6))
    q, k = rope(
        q, k, call["positions"], call["cos_sin"], interleaved=call.arguments.get("interleaved", False)
    )
    write_kv(k, call["v"], k_cache, v_cache, call["slots"])
    yield "a norm, a rotation and then a write", (q, k_cache, v_cache), call()


_CASES = [
    Case("pages of 16", in_any_layout, typical=True, rows=37, heads=2, dim=128),
    Case("pages of 1", in_any_layout, rows=37, heads=3, dim=80, page_size=1),
    Case("odd sizes", in_any_layout, rows=37, heads=7, dim=13, page_size=7),
    Case("slots outside the cache", rows=67, heads=1, dim=256, stray=40),
    Case("many rows", _in_any_chunks, on_any_threads, small=False, rows=4099, heads=2, dim=64),
]
_SAME_BITS = (_fused_or_not, in_any_layout)
_FUSED_CASES = [
    Case("normed", *_SAME_BITS, typical=True, rows=37, dim=128, heads=(8, 2)),
    Case("not normed", *_SAME_BITS, rows=37, dim=64, heads=(9, 3), normed=False),
    Case("a weight for each head", *_SAME_BITS, rows=37, dim=256, heads=(5, 3), per_head=True, eps=0.5),
    Case("no queries", _fused_or_not, rows=37, dim=96, heads=(0, 3)),
    Case("interleaved", *_SAME_BITS, rows=37, dim=64, interleaved=True),
    Case("head size 96", *_SAME_BITS, rows=37, dim=96),
    Case("partial", *_SAME_BITS, rows=37, dim=128, rotary=32),
    Case("partial and odd", *_SAME_BITS, rows=37, dim=77, rotary=22, heads=(7, 7), normed=False),
    Case("a warp to a head", *_SAME_BITS, rows=5, dim=512, context=9),
    Case("heads wider than a warp", *_SAME_BITS, rows=5, dim=1024, context=9),
    Case("very wide heads", _fused_or_not, small=False, rows=3, dim=20_002, rotary=18_000, context=9),
    Case("indices outside the table and the cache", *_SAME_BITS, rows=67, dim=64, context=100, stray=40),
    Case("groups of heads", *_SAME_BITS, rows=1101, dim=128, heads=(9, 3), stray=30),
    Case("groups of heads not normed", *_SAME_BITS, rows=2201, dim=64, heads=(9, 3), normed=False),
    Case("many rows", _fused_or_not, _in_any_chunks, on_any_threads, small=False, rows=4099, dim=128),
]
_CACHES = ("k_cache", "v_cache")
SUITES = [
    Suite(write_kv, _make, _CASES, writes=_CACHES),
    Suite(rope_write_kv, _make_fused, _FUSED_CASES, writes=_CACHES),
    *attention_cases.SUITES,
]
