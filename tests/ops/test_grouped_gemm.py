"""What the shared cases of `grouped_linear` and `moe` leave out."""

import dataclasses

import pytest
import torch

from truewarp import ops
from truewarp.ops import gpu
from truewarp.ops.dispatch import use_reference
from truewarp.ops.gpu import Gpu
from truewarp.ops.quantization.formats import PRODUCTS
from truewarp.ops.verification import gradients
from truewarp.ops.verification.invariance import difference
from truewarp.ops.verification.suite import Draw, poisoned_allocations
from truewarp.ops.verification.trials import suites
from truewarp.ops.verification.views import misaligned

_INT32 = torch.iinfo(torch.int32)


def _product(device, **sizes):
    sizes = {"rows": 45, "experts": 5, "n": 80, "k": 128} | sizes
    return suites()["grouped_linear"].call(Draw(device, torch.bfloat16), **sizes)


def _layer(device, **sizes):
    sizes = {"rows": 23, "experts": 5, "hidden": 256, "inner": 128, "top_k": 2} | sizes
    return suites()["moe"].call(Draw(device, torch.bfloat16), **sizes)


@pytest.mark.parametrize("layout", [torch.clone, misaligned], ids=["aligned", "misaligned"])
@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ([-7, 3, 2, 30, 99, 5], [0, 3, 3, 30, 45, 45]),
        ([4, _INT32.min, 9, 9, 0, 20], [4, 4, 9, 9, 9, 20]),
        ([0, _INT32.max, _INT32.min, _INT32.max, 0, 45], [0, 45, 45, 45, 45, 45]),
        ([0, 5, 2**32 + 7, -(2**32) + 9, 0, 0], [0, 5, 45, 45, 45, 45]),
        ([45, 0, 9, 18, 27, 36], [45] * 6),
    ],
)
def test_bad_offsets_count_as_their_running_maximum(device, layout, given, meant):
    call = _product(device)
    x, weight = layout(call["x"]), call["weight"]
    offsets = torch.tensor(
        given, device=device, dtype=torch.int64 if max(given) > _INT32.max else torch.int32
    )
    guarded, expected = call.draw.poison(2, 3 * 45, 80)
    ops.grouped_linear(x, weight, offsets, out=guarded[45:90])
    for expert, rows in enumerate(map(slice, meant, meant[1:])):
        ops.linear(call["x"][rows], weight[expert], out=expected[45:90][rows])
    assert difference([guarded], [expected]) is None


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [1, 127, 128, 129, 700])
def test_any_offsets_mean_the_same_on_a_gpu(experts):
    call = _product("cuda", rows=3000, experts=experts)
    for seed in range(4):
        noise = Draw("cuda", torch.bfloat16, seed).integers(-100, 100, experts + 1)
        noisy = call.replace(offsets=(call["offsets"] + noise).int())
        bounds = noisy["offsets"].cummax(0).values.clamp(0, 3000).tolist()
        expected = call.draw.poison(3000, 80)
        for matrix, rows in zip(call["weight"], map(slice, bounds, bounds[1:]), strict=True):
            ops.linear(call["x"][rows], matrix, out=expected[rows])
        for out in noisy(out=call.draw.poison(3000, 80)):
            assert difference([out], [expected]) is None


@pytest.mark.parametrize("gate", [None, "silu"])
def test_rows_that_no_expert_owns_reach_no_gradient(device, gate):
    call = _product(device, gate=gate)
    call = call.replace(offsets=call["offsets"].clamp(4, 40))
    unowned = torch.tensor([0, 1, 2, 3, 40, 41, 42, 43, 44], device=device)

    def pull_back(filler):
        x, weight = call["x"].index_fill(0, unowned, filler).requires_grad_(), call["weight"].requires_grad_()
        with poisoned_allocations():
            (out,) = call.replace(x=x).invoke()
            return torch.autograd.grad(out, (x, weight), torch.ones_like(out).index_fill(0, unowned, filler))

    clean = pull_back(0.0)
    assert difference(pull_back(torch.nan), clean) is None
    assert not clean[0][unowned].any()
    assert clean[0][4:40].any(1).all()


def test_the_reference_can_be_differentiated_in_a_kernels_place():
    with use_reference():
        assert list(gradients.faults(_product("cpu", gate="silu"))) == []


@pytest.mark.gpu
@pytest.mark.parametrize("gate", [None, "silu"])
def test_experts_past_32_bit_offsets(gate):
    draw, experts, n, k = Draw("cuda", torch.bfloat16), 130, 4096, 4096
    weight = torch.empty(experts, n, k, dtype=draw.dtype, device="cuda")
    weight[-1] = draw.normal(n, k, scale=k**-0.5)
    x, offsets = draw.normal(20, k), torch.tensor([0] * experts + [20], device="cuda")
    expected = ops.gated_linear(x, weight[-1]) if gate else ops.linear(x, weight[-1])
    for each in (x, misaligned(x)):
        assert difference([ops.grouped_linear(each, weight, offsets, gate=gate)], [expected]) is None


@pytest.mark.gpu
def test_gradients_of_experts_past_32_bit_offsets():
    draw, experts, n, k = Draw("cuda", torch.bfloat16), 130, 4096, 4096
    x, matrix, upstream = draw.normal(20, k), draw.normal(1, n, k, scale=k**-0.5), draw.normal(20, n)

    def last_gradient(count):
        weight = matrix.requires_grad_().expand(count, n, k)
        out = ops.grouped_linear(x, weight, torch.tensor([0] * count + [20], device="cuda"))
        return torch.autograd.grad(out, weight, upstream)[0][-1].clone()

    assert difference([last_gradient(experts)], [last_gradient(1)]) is None


@pytest.mark.gpu
def test_the_tiles_for_other_architectures(monkeypatch):
    call = _product("cuda", rows=700, k=136, fp32_out=True)
    expected = call()
    monkeypatch.setattr(gpu, "describe", lambda device: Gpu(multiprocessors=108, is_hopper=False))
    assert difference(call(), expected) is None
    assert list(gradients.faults(call)) == []


@pytest.mark.parametrize(
    ("stored", "block", "options", "x_block"),
    [
        ("fp8", (128, 128), {"activations": "fp8"}, (1, 128)),
        ("int8", (1, 0), {"activations": "int8"}, (1, 0)),
        ("int8", (1, 0), {"activations": "int8", "group_size": 64}, (1, 64)),
        ("int8", (1, 0), {}, None),
        ("uint4", (1, 64), {}, None),
    ],
)
def test_quantised_experts_have_the_bits_of_dense_layers(device, stored, block, options, x_block):
    call = _layer(device)
    x, chosen = call["x"], call["experts"]
    gate_up, down = (ops.quantize(call[name], stored, block=block) for name in ("gate_up", "down"))

    def operand(rows):
        return ops.quantize(rows, options["activations"], block=x_block) if options else rows

    every = torch.cat(
        [ops.linear(operand(ops.gated_linear(operand(x), gate_up[e])), down[e]) for e in range(5)]
    )
    places = chosen * len(x) + torch.arange(len(x), device=device, dtype=torch.int32)[:, None]
    expected = ops.combine(every, places, call["weights"])
    assert difference(call(gate_up=gate_up, down=down, **options), [expected]) is None


@pytest.mark.parametrize("stored", ["int8", "fp8"])
def test_many_tokens_are_quantised_before_they_are_copied_with_the_same_bits(device, stored):
    call = _layer(device, rows=4100, hidden=128, inner=64)
    quantized = {name: ops.quantize(call[name], stored, block=(1, 64)) for name in ("gate_up", "down")}
    call = call.replace(activations=stored, **quantized)
    (whole,), rows = call(), slice(2000, 2300)
    assert difference([whole[rows]], call.only(rows)()) is None
    compiled = torch.compile(ops.moe, fullgraph=True, backend="aot_eager")
    assert difference(call.invoke(compiled), [whole]) is None


def test_a_format_without_a_grouped_kernel_is_named(monkeypatch):
    call, key = _product("cpu"), (None, "int8")
    monkeypatch.setitem(PRODUCTS, key, dataclasses.replace(PRODUCTS[key], grouped_linear=None))
    with pytest.raises(TypeError, match=r"^weight is in int8, which has no grouped kernel for x in floats"):
        call(weight=ops.quantize(call["weight"], "int8"))


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (_product, "weight", lambda weight: weight[:0]),
        (_product, "weight", lambda weight: weight[:, :, 1:]),
        (_product, "offsets", lambda offsets: offsets[1:]),
        (_product, "gate", "relu"),
        (_product, "out_dtype", torch.float16),
        (lambda device: _product(device, gate="silu"), "weight", lambda weight: weight[:, 1:]),
        (lambda device: _product(device, gate="silu"), "out_dtype", torch.float32),
        (_layer, "gate_up", lambda weight: weight[:0]),
        (_layer, "gate_up", lambda weight: weight[:, 1:]),
        (_layer, "down", lambda weight: weight[1:]),
        (_layer, "down", lambda weight: weight.mT),
        (_layer, "down", lambda weight: ops.quantize(weight.half(), "int8")),
        (_layer, "experts", lambda experts: experts[1:]),
        (_layer, "weights", lambda weights: weights[:, 1:]),
        (_layer, "kind", None),
        (_layer, "activations", "uint4"),
        (_layer, "activations", "int8"),
        (_layer, "group_size", 64),
    ],
)
def test_a_wrong_size_or_setting_is_named(make, name, value):
    call = make("cpu")
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b"):
        call(**{name: value(call[name]) if callable(value) else value})
