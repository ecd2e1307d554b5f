"""Writes to a quantised cache, and what the operators refuse as one. Attention's cases are shared ones."""

import dataclasses

import pytest
import torch

from truewarp import ops
from truewarp.ops import dispatch
from truewarp.ops.kv_cache.formats import CODES, decode, parts_of
from truewarp.ops.verification.invariance import difference
from truewarp.ops.verification.suite import Draw
from truewarp.ops.verification.trials import suites
from truewarp.ops.verification.views import LAYOUTS, duplicate, map_tensors, tensors_in

CACHES = ("k_cache", "v_cache")
formats = pytest.mark.parametrize("format", CODES)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def _quantize(x, format):
    with dispatch.use_reference():
        return ops.quantize(x, format, block=(1, 0))


def _call(operator, device, dtype=torch.bfloat16, **parameters):
    """Its caches hold other tokens already, which a write must leave alone."""
    call = suites()[operator].call(Draw(device, dtype), **parameters)
    return call.map(lambda cache: call.draw.normal(*cache.shape), CACHES)


def _in_format(call, format):
    return call.replace(**{name: _quantize(call[name], format) for name in CACHES})


def _assert_writes_the_codes_of_quantize(call, format):
    *returned, k_cache, v_cache = call()
    expected = tensors_in([*returned, _quantize(k_cache, format), _quantize(v_cache, format)])
    for layout in (duplicate, *LAYOUTS):
        assert difference(tensors_in(_in_format(call, format).map(layout)()), expected) is None, layout


@formats
@pytest.mark.parametrize(
    ("dim", "dtype"), [(128, torch.bfloat16), (32, torch.float16), (96, torch.float32), (256, torch.float16)]
)
def test_a_write_stores_the_codes_of_quantize(device, format, dim, dtype):
    call = _call("write_kv", device, dtype, rows=67, heads=3, dim=dim, page_size=7, stray=20)
    k = call["k"]
    k[:8], k[8:16], k[16:24] = 0, k[8:16].abs(), -k[16:24].abs()
    k[24:32] *= torch.finfo(dtype).tiny
    k[32:40] *= torch.finfo(dtype).max / 16
    _assert_writes_the_codes_of_quantize(call, format)


@formats
@pytest.mark.parametrize(
    "parameters",
    [
        {"dim": 128, "heads": (7, 3), "stray": 20},
        {"dim": 64, "heads": (9, 3), "normed": False, "dtype": torch.float16},
        {"dim": 32},
        {"dim": 96, "rotary": 32, "interleaved": True, "per_head": True},
    ],
    ids=["128", "64", "32", "partial"],
)
def test_the_fused_write_equals_its_parts(device, format, parameters):
    _assert_writes_the_codes_of_quantize(_call("rope_write_kv", device, rows=37, **parameters), format)


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_a_head_may_end_inside_a_vector(device, format):
    _assert_writes_the_codes_of_quantize(_call("write_kv", device, rows=9, heads=3, dim=40), format)


@formats
def test_a_head_that_is_not_finite_stays_so_and_spares_the_others(device, format):
    call = _in_format(_call("write_kv", device, rows=4, heads=1, dim=64), format)
    call["k"][:3, 0, 5] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    rows = decode(*parts_of(call()[0]), torch.float32).flatten(0, 2)[call["slots"]]
    assert rows[:3].isnan().all()
    assert rows[3].isfinite().all()


@formats
def test_decoding_is_that_of_dequantize(format):
    cache = _quantize(Draw("cpu", torch.float16).normal(3, 4, 2, 64), format)
    assert difference([decode(*parts_of(cache), cache.dtype)], [ops.dequantize(cache)]) is None


@pytest.mark.parametrize("operator", ["write_kv", "rope_write_kv"])
@pytest.mark.parametrize("format", ["fp8", "uint4"])
def test_writes_compile_and_take_no_tokens(device, operator, format):
    sizes = {"dim": 64, "heads": 2 if operator == "write_kv" else (4, 2)}
    call = _in_format(_call(operator, device, rows=5, **sizes), format)
    compiled = torch.compile(call.suite.function, fullgraph=True, backend="aot_eager")
    assert difference(tensors_in(call.fresh().invoke(compiled)), tensors_in(call())) is None
    empty = _in_format(_call(operator, device, rows=0, **sizes), format)
    assert difference(tensors_in(empty()[-2:]), tensors_in([empty[name] for name in CACHES])) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x, "must be a Quantized as the other"),
        (lambda x: _quantize(x, "fp8"), "must be in int8 as k_cache is"),
        (lambda x: ops.quantize(x, "mxfp4"), "must be in int8 or fp8 or uint4"),
        (lambda x: ops.quantize(x, "int8", block=(1, 32)), r"must have block \(1, 0\)"),
        (lambda x: ops.quantize(x, "int8", zeros=True), "zeros only in uint4"),
        (lambda x: ops.quantize(x, "int8", hadamard=True), "no hadamard"),
        (lambda x: dataclasses.replace(_quantize(x, "int8"), dtype=torch.float16), "must have dtype"),
        (lambda x: _quantize(x[1:], "int8"), "must have shape"),
        (lambda x: map_tensors(lambda t: t[:1].expand(t.shape), _quantize(x, "int8")), "expanded view"),
    ],
)
def test_an_unsupported_cache_is_refused_by_name(change, message):
    call = _call("write_kv", "cpu", rows=20, heads=1, dim=64)
    with pytest.raises((TypeError, ValueError), match=f"^v_cache .*{message}"):
        _in_format(call, "int8").replace(v_cache=change(call["v_cache"])).invoke()


@pytest.mark.parametrize("dim", [12, 264])
def test_an_unsupported_head_size_is_refused(dim):
    with pytest.raises(ValueError, match="multiples of 8 up to 256"):
        _in_format(_call("write_kv", "cpu", rows=2, heads=1, dim=dim), "fp8")()


def _attention(device, **parameters):
    sizes = {"format": "int8", "requests": [(1, 40), (3, 20), (1, 33)], "heads": (4, 2), "dim": 128}
    return suites()["quantized_attention"].call(Draw(device, torch.bfloat16), **sizes | parameters)


@formats
def test_wild_pages_and_lengths_are_clamped(device, format):
    call = _attention(device, format=format).map(
        lambda part: part.view(torch.uint8).clamp(max=60).view(part.dtype), CACHES
    )
    table = call["page_table"].long()
    table[:, 0] = torch.tensor([-1, 2**32 + 1, 2**31 - 1])
    call = call.replace(page_table=table, kv_lengths=torch.tensor([2**40, 20, -5], device=device))
    decoded = {name: decode(*parts_of(call[name]), torch.bfloat16) for name in CACHES}
    assert difference(call(), call(**decoded)) is None


@pytest.mark.parametrize("size", [2.0**-120, 2.0**108, 2.0**118])
def test_values_of_any_size_decode_exactly(device, size):
    call = _attention(device)
    call["v_cache"].scales.mul_(size)
    decoded = {name: decode(*parts_of(call[name]), torch.bfloat16) for name in CACHES}
    assert call()[0].isfinite().all()
    assert difference(call(), call(**decoded)) is None


@pytest.mark.parametrize("products", ["qk", "qk_pv"])
def test_int8_products_are_close_to_the_plain_ones_but_not_them(device, products):
    call = _attention(device)
    plain = call()[0].float()
    assert 0.003 < (call(int8_products=products)[0] - plain).norm() / plain.norm() < 0.05


def test_attention_refuses_what_a_quantised_cache_cannot_do():
    with pytest.raises(ValueError, match="int8_products must be None, 'qk' or 'qk_pv'"):
        _attention("cpu", int8_products=True)()
    with pytest.raises(ValueError, match="only supported with caches that are Quantized in int8"):
        _attention("cpu", format="fp8", int8_products="qk")()
    with pytest.raises(ValueError, match="supports head sizes 64 and 128, not 24"):
        _attention("cpu", dim=24, int8_products="qk")()
    with pytest.raises(ValueError, match="q requires grad"):
        _attention("cpu").map(torch.Tensor.requires_grad_, ["q"])()
