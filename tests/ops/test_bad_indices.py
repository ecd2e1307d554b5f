"""Indices on the device cannot be checked without waiting for it, so any value must be safe."""

import pytest
import torch

from truewarp.ops.verification.accuracy import exact, judge, plain
from truewarp.ops.verification.invariance import difference

# Some of these look valid once cut to 32 bits.
_WILD = [-1, -(2**31), 2**31 - 1, 2**31, 2**32 + 1, -(2**32) + 1, 2**62, -(2**63), 2**63 - 1]
_INDEX = {
    "embedding": "tokens",
    "rope": "positions",
    "write_kv": "slots",
    "rope_write_kv": "slots",
    "token_logprobs": "tokens",
    "linear_logprobs": "tokens",
    "sample": "positions",
    "paged_attention": "page_table",
}


def _only(*names):
    return pytest.mark.trials(where=lambda trial: trial.suite.name in names)


def _assert_as_the_reference(call):
    for outputs in zip(call(), plain(call), exact(call), strict=True):
        assert judge(*outputs)[1] is None


def _without_poison(call):
    return call.map(lambda cache: call.draw.normal(*cache.shape), ["k_cache", "v_cache"])


@_only(*_INDEX)
def test_wild_indices_do_what_the_docstring_says(typical):
    call, name = _without_poison(typical.call()), _INDEX[typical.suite.name]
    indices = call[name].long()
    column = indices[:, 0] if indices.dim() == 2 else indices
    column[: len(_WILD)] = torch.tensor(_WILD[: len(column)])
    _assert_as_the_reference(call.replace(**{name: indices}))


@_only("paged_attention")
def test_lengths_are_clamped_to_the_page_table(typical):
    call = _without_poison(typical.call())
    _assert_as_the_reference(call.replace(kv_lengths=torch.tensor(_WILD[:7], device=typical.device)))


@_only("attention", "paged_attention")
def test_queries_of_no_request_give_zeros(typical):
    call = typical.call()
    out, lse = call(
        q=torch.cat([call["q"][:3], call["q"], call["q"][:5]]), cu_seqlens_q=call["cu_seqlens_q"] + 3
    )
    assert difference((out[3:-5], lse[3:-5]), call()) is None
    for rows in (slice(3), slice(-5, None)):
        assert (out[rows] == 0).all()
        assert (lse[rows] == -torch.inf).all()


@_only("attention", "paged_attention")
def test_wild_offsets_stay_inside_their_tensors(typical):
    """Such a batch has no right answer, but a read of the NaN around a tensor or a write to it would show."""

    def fenced(tensor):
        return torch.stack([tensor * torch.nan, tensor, tensor * torch.nan])[1]

    call = _without_poison(typical.call()).map(fenced, ["q", "k", "v", "k_cache", "v_cache"])
    rows = len(call["q"])
    for name in {"cu_seqlens_q", "cu_seqlens_k", "cu_prompts"} & set(call.arguments):
        for _ in range(8):
            wild = call.draw.choice([*_WILD, -9, 0, 2, rows, rows + 9], len(call[name]))
            out = fenced(torch.zeros_like(call["q"]))
            call(**{name: wild}, out=out)
            assert out.isfinite().all(), (name, wild)
            assert out._base[::2].isnan().all(), (name, wild)
