"""Plain attention's batches, with their caches quantised."""

from typing import Any
from unittest import mock

import torch

from truewarp.ops import gpu
from truewarp.ops.kv_cache.formats import decode, encode, from_parts, parts_of
from truewarp.ops.quantization.quantized import Quantized
from truewarp.ops.softmax_attention import cases, paged_attention
from truewarp.ops.verification.invariance import in_any_layout, on_any_threads, select
from truewarp.ops.verification.suite import BF16, FP16, FP32, Arguments, Call, Case, Comparisons, Draw, Suite
from truewarp.ops.verification.views import reordered

_CACHES = ("k_cache", "v_cache")


def _make(draw: Draw, format: str, ranged: bool = False, tree: bool = False, **parameters: Any) -> Arguments:
    """Heads differ in size, so that a wrong scale shows. Unused slots get a scale of NaN."""
    arguments = cases._make_paged(draw, **parameters)
    for name in _CACHES:
        cache = arguments[name]
        cache *= draw.normal(*cache.shape[:-1], 1, scale=0.4).exp()
        arguments[name] = from_parts(cache.dtype, *encode(cache, format))
    tokens, heads, _ = arguments["q"].shape
    if ranged:
        starts = draw.integers(0, 300, tokens, 1)
        arguments |= {"key_ranges": torch.cat([starts, starts + 200], 1), "sinks": draw.normal(heads)}
    if tree:
        nodes = [(node - 1) // 2 for queries, _ in parameters["requests"] for node in range(queries)]
        arguments["parents"] = cases._indices(draw, nodes)
    return arguments


def _as_dequantized(call: Call) -> Comparisons:
    caches: dict[str, Quantized] = {name: call[name] for name in _CACHES}
    decoded = {name: decode(*parts_of(cache), cache.dtype) for name, cache in caches.items()}
    yield "the dequantised cache", call(), call(**decoded)


def _with_each_heads_tokens_together(call: Call) -> Comparisons:
    yield "the engine's layout", call.map(lambda part: reordered(part, (0, 2, 1, 3)), _CACHES)(), call()


def _as_dequantized_on_other_gpus(call: Call) -> Comparisons:
    if call.draw.device.type != "cuda":
        return
    other = gpu.describe(call.draw.device)._replace(is_hopper=False)
    with mock.patch.object(gpu, "describe", lambda _: other):
        compared = [(f"{varied}, in Triton", *outputs) for varied, *outputs in _as_dequantized(call)]
    yield from compared  # type: ignore[misc]


def _in_prefill_or_decode(call: Call) -> Comparisons:
    """The call is one whole prompt."""
    if call.draw.device.type == "cpu" and call.arguments.get("int8_products"):
        return
    prefill, length = call(), len(call["q"])
    ends = [position + 1 for position in [*cases._EDGES, length - 1] if position < length]
    for size in (1, 3, 20, 255):
        for chosen in (ends, ends[-1:]):
            part, rows = cases._spans(call, [(0, max(end - size, 0), min(size, end), end) for end in chosen])
            yield f"{len(chosen)} chunks of {size}", part(), select(prefill, rows)


_USUAL: dict[str, Any] = {"heads": (8, 2), "dim": 128, "dtypes": BF16}
_THREES: dict[str, Any] = {"heads": (6, 2), "dim": 64, "dtypes": FP16}
_SAME = (_as_dequantized, _with_each_heads_tokens_together, cases._with_any_hints)
# Triton compiles for seconds for each format, head size and mask, so few cases go through it.
_EVERYWHERE = (*_SAME, _as_dequantized_on_other_gpus)
_FEW = [(1, 17), (3, 140)]
_TREES = [(7, 260), (15, 140), (3, 3)]


def _prompt(name: str, length: int, *more: Any, **parameters: Any) -> Case:
    return Case(name, _in_prefill_or_decode, *more, small=False, requests=[(length, length)], **parameters)


def _on_a_gpu(sizes: dict[str, Any]) -> dict[str, Any]:
    return sizes | {"dtypes": (), "gpu_dtypes": sizes["dtypes"]}


def _format_cases(format: str) -> list[Case]:
    def case(name: str, *invariances: Any, **parameters: Any) -> Case:
        return Case(f"{format} {name}", *invariances, format=format, **parameters)

    return [
        case("mixed", *_EVERYWHERE, typical=format == "uint4", requests=cases._MIXED, **_USUAL),
        case("pages of 7", *_SAME, in_any_layout, requests=_FEW, page_size=7, **_THREES),
        case(
            "head size 96",
            *_SAME,
            requests=cases._KEYLESS,
            heads=(7, 1),
            dim=96,
            dtypes=BF16,
            gpu_dtypes=FP16,
        ),
        case("head size 32", *_SAME, requests=cases._PROMPTS, heads=(2, 2), dim=32, dtypes=BF16),
        case("fp16", *_SAME, requests=cases._MIXED, **_on_a_gpu(_USUAL | {"dtypes": FP16})),
        case("fp16 decode", *_SAME, requests=cases._DECODES, **_on_a_gpu(_THREES)),
        case("a window", *_SAME, requests=cases._MIXED, window=150, **_on_a_gpu(_USUAL)),
        case("many requests", *_SAME, small=False, requests=cases._CROWD, **_on_a_gpu(_USUAL)),
        _prompt(f"{format} a long prompt", 4200, _as_dequantized, format=format, **_on_a_gpu(_USUAL)),
    ]


def _product_cases(products: str) -> list[Case]:
    options: dict[str, Any] = {"format": "int8", "int8_products": products}
    return [
        Case(f"{products} mixed", requests=cases._MIXED + cases._KEYLESS, **options, **_USUAL),
        Case(f"{products} window", requests=_FEW, window=70, heads=(3, 1), dim=64, dtypes=FP16, **options),
        Case(f"{products} wide window", requests=_FEW, window=70, **options, **_on_a_gpu(_USUAL)),
        _prompt(f"{products} prompt", 2100, cases._with_any_hints, **options, **_on_a_gpu(_USUAL)),
    ]


_CASES = [
    *_format_cases("uint4"),
    *_format_cases("int8"),
    *_format_cases("fp8"),
    *_product_cases("qk"),
    *_product_cases("qk_pv"),
    Case("head size 40", *_SAME, format="fp8", requests=cases._DECODES, heads=(4, 2), dim=40, dtypes=BF16),
    Case("head size 256", *_SAME, format="int8", requests=cases._KEYLESS, heads=(2, 2), dim=256, dtypes=BF16),
    Case("fp32", _as_dequantized, format="uint4", requests=[(5, 70)], heads=(4, 1), dim=64, dtypes=FP32),
    Case(
        "ranges and sinks", *_SAME, format="int8", requests=cases._MIXED, ranged=True, soft_cap=20, **_USUAL
    ),
    Case("trees", *_SAME, format="fp8", requests=_TREES, tree=True, window=100, **_USUAL),
    _prompt("a prompt in a window", 600, on_any_threads, format="int8", window=200, **_THREES),
]
SUITES = [
    Suite(
        paged_attention,
        _make,
        _CASES,
        empty={"requests": []},
        label="quantized_attention",
        differentiable=False,
    )
]
