"""Sizes and values at which kernels tend to go wrong."""

import math
import mmap

import filelock
import pytest
import torch

from truewarp import ops
from truewarp.ops.verification.invariance import difference
from truewarp.ops.verification.suite import Draw
from truewarp.ops.verification.trials import suites
from truewarp.ops.verification.views import misaligned

_FAR = 2**31
_ARENA = _FAR + 2**22
_OTHER_CACHE = {"k_cache": "v_cache", "v_cache": "k_cache"}


@pytest.fixture
def arena(tmp_path_factory):
    """Makes a tensor of over 2^31 bf16 elements. On the CPU, only the pages touched take memory."""

    def make(device):
        if torch.device(device).type == "cuda":
            return torch.empty(_ARENA, dtype=torch.bfloat16, device=device)
        memory = mmap.mmap(-1, 2 * _ARENA, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        return torch.frombuffer(memory, dtype=torch.bfloat16)

    # Parallel workers take turns, or together they would exhaust a GPU.
    with filelock.FileLock(tmp_path_factory.getbasetemp().parent / "arena.lock"):
        yield make
        torch.cuda.empty_cache()


def _spread(tensor, dimension, memory):
    """Copy `tensor` so that its last slice along `dimension` starts past element 2^31."""
    strides = list(
        torch.empty_like(tensor.select(dimension, 0), memory_format=torch.contiguous_format).stride()
    )
    strides.insert(dimension, (_FAR // (tensor.shape[dimension] - 1) // 16 + 1) * 16)
    return memory.as_strided(tensor.shape, strides).copy_(tensor)


def test_offsets_past_32_bits(typical, arena):
    memory = arena(typical.device)
    # With two rows, the stride itself is past 32 bits.
    for call in [typical.call(), *([typical.call(rows=2)] if typical.suite.per_row else [])]:
        expected = call()
        if (len(expected) == 1 and not typical.suite.writes) or "return_lse" in call.arguments:
            call = call.replace(out=torch.zeros_like(expected[0]))
        for name, tensor in call.arguments.items():
            if not isinstance(tensor, torch.Tensor) or tensor.dtype != memory.dtype:
                continue
            for dimension in (dimension for dimension, size in enumerate(tensor.shape) if size > 1):
                far = _spread(tensor, dimension, memory)
                spread = {name: far}
                if typical.suite.name == "sparse_attention" and name in _OTHER_CACHE:
                    # It needs its two caches arranged alike.
                    other = _OTHER_CACHE[name]
                    spread[other] = _spread(call[other], dimension, memory[2**21 :])
                outputs = call.fresh().replace(**spread).invoke()
                assert difference(outputs, expected) is None, (name, dimension)
                if name == "out":
                    far.fill_(torch.nan)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(arena):
    draw = Draw("cuda", torch.bfloat16)
    x, weight = arena("cuda").view(-1, 128), draw.normal(128)
    tokens, table = torch.arange(len(x), device="cuda") % 7, draw.normal(7, 128)
    ops.embedding(tokens, table, out=x)
    ops.gelu(ops.rms_norm(x, weight, out=x), out=x)
    expected = ops.gelu(ops.rms_norm(table, weight))
    for rows in (slice(100), slice(-100, None)):
        assert difference([x[rows]], [expected[tokens[rows]]]) is None


@pytest.mark.parametrize("vocabulary", [1, 4097, 50_257])
def test_equal_logits_give_minus_log_vocabulary(device, vocabulary):
    logits = torch.full((3, vocabulary), -10.0, device=device, dtype=torch.bfloat16)
    tokens = torch.tensor([0, vocabulary // 2, vocabulary - 1], device=device)
    logprobs, entropy = ops.token_logprobs(logits, tokens, return_entropy=True)
    assert logprobs.tolist() == pytest.approx([-math.log(vocabulary)] * 3, rel=1e-6)
    assert entropy.tolist() == pytest.approx([math.log(vocabulary)] * 3, rel=1e-6)


@pytest.mark.trials(where=lambda trial: trial.suite.name == "paged_attention")
def test_unused_slots_have_no_effect(typical):
    call = typical.call()
    assert call["k_cache"].isnan().any()
    for filler in (0.0, torch.inf):
        filled = call.map(lambda cache, filler=filler: cache.nan_to_num(filler), ["k_cache", "v_cache"])
        assert difference(filled(), call()) is None


def test_merging_empty_segments_gives_zero(device):
    """The long request makes a GPU split the others too, into segments that are all empty."""
    requests = [(1, 0), (1, 1100), (1, 0)]
    call = suites()["paged_attention"].call(
        Draw(device, torch.bfloat16), requests=requests, heads=(8, 2), dim=128
    )
    out, lse = call(max_seqlen_q=1, max_seqlen_k=1100)
    assert (out[::2] == 0).all()
    assert (lse[::2] == -torch.inf).all()
    assert out[1].isfinite().all()


@pytest.mark.trials(where=lambda trial: "attention" in trial.suite.name and not trial.suite.writes)
@pytest.mark.trials(where=lambda trial: trial.suite.name != "merge_attention")  # It has no requests.
def test_nan_in_one_request_reaches_no_other(typical):
    call = typical.call()
    expected, (start, end) = call(), call["cu_seqlens_q"][1:3].tolist()
    call["q"][start:end] = torch.nan
    for name in ("k", "v"):
        if "cache" in call.arguments:
            getattr(call["cache"], "scales", call["cache"])[call["page_table"][1]] = torch.nan
        elif name in call.arguments:
            call[name][slice(*call["cu_seqlens_k"][1:3].tolist())] = torch.nan
        else:
            cache = call[f"{name}_cache"]
            getattr(cache, "scales", cache)[call["page_table"][1]] = torch.nan
    for rows in (slice(start), slice(end, None)):
        assert difference([output[rows] for output in call()], [output[rows] for output in expected]) is None


def test_an_empty_sum_leaves_the_bias(device):
    call = suites()["linear"].call(Draw(device, torch.bfloat16), rows=3, n=16, k=0, bias=True)
    assert difference(call(), [call["bias"].expand(3, -1)]) is None


@pytest.mark.parametrize("depth", [64, 192])
def test_a_sum_of_negative_zeros_has_one_sign_on_every_path(device, depth):
    """Kernels differ in whether a sum starts from zero, and in how many zeros pad its end."""
    call = suites()["linear"].call(Draw(device, torch.bfloat16), rows=600, n=512, k=depth, fp32_out=True)
    call = call.replace(x=torch.zeros_like(call["x"]), weight=-torch.ones_like(call["weight"]))
    whole = call()
    assert (whole[0] == 0).all()
    for rows in (1, 20, 130):
        for layout in (torch.clone, misaligned):
            assert difference(call(x=layout(call["x"][:rows])), [whole[0][:rows]]) is None
