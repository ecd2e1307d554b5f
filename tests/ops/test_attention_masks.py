"""Attention's masks against transformers' own modules, and on input that is wrong."""

from types import SimpleNamespace

import pytest
import torch
from transformers import MistralConfig
from transformers.masking_utils import create_sliding_window_causal_mask
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.mistral import modeling_mistral

from truewarp import ops
from truewarp.ops.dispatch import use_reference
from truewarp.ops.verification import gradients
from truewarp.ops.verification.suite import Draw
from truewarp.ops.verification.trials import suites

TOKENS, HEADS, DIM = 150, 6, 64


def packed(device, dtype=torch.float16, requests=((TOKENS, TOKENS),), **masks):
    return suites()["masked_attention"].call(
        Draw(device, dtype), requests=requests, heads=(HEADS, 2), dim=DIM, **masks
    )


@pytest.mark.parametrize(
    ("modeling", "masks"),
    [
        (modeling_mistral, {"window": 40}),
        (modeling_gemma2, {"window": 40, "soft_cap": 3.0}),
        (modeling_gpt_oss, {"window": 40, "sinks": True}),
    ],
    ids=["mistral", "gemma2", "gpt_oss"],
)
def test_results_and_gradients_match_transformers(modeling, masks, device):
    call, _, leaves = gradients.on_leaves(packed(device, **masks))
    q, k, v = (call[name].float().transpose(0, 1)[None] for name in "qkv")
    config = MistralConfig(sliding_window=40, attn_implementation="eager")
    mask = create_sliding_window_causal_mask(config, q[:, 0], None, None)
    sinks = call["sinks"].float() if "sinks" in masks else None
    module = SimpleNamespace(num_key_value_groups=HEADS // 2, training=False, sinks=sinks)
    options = {"scaling": DIM**-0.5, "softcap": masks.get("soft_cap")}
    theirs, ours = modeling.eager_attention_forward(module, q, k, v, mask, **options)[0][0], call.invoke()[0]
    upstream = call.draw.normal(*ours.shape)
    found, expected = (
        (out.half(), *torch.autograd.grad(out, leaves, upstream)) for out in (ours, theirs.half())
    )
    for mine, other in zip(found, expected, strict=True):
        assert (mine - other).float().norm() < 2e-3 * other.float().norm()


def test_a_window_of_one_returns_each_querys_own_value(device):
    call = packed(device, window=1)
    assert torch.equal(call()[0], call["v"].repeat_interleave(HEADS // 2, 1))


def test_a_query_that_sees_nothing_gets_zero_and_only_its_sink(device):
    call = packed(device, requests=[(3, 200)], sinks=True, causal=False)
    ranges = torch.tensor([[5, 5], [150, 20], [200, 2**40]], device=device)
    for sinks in (None, call["sinks"]):
        out, lse = call(key_ranges=ranges, sinks=sinks)
        assert not out.any()
        expected = torch.full_like(lse, -torch.inf) if sinks is None else sinks.float().expand_as(lse)
        torch.testing.assert_close(lse, expected)


def test_wild_parents_are_clamped_and_a_tree_may_lack_keys(device):
    call = packed(device, requests=[(6, 130), (4, 2), (2, 0)], window=90)
    parents = torch.tensor([0, 5, -7, 2**40, 3, -(2**40), -1, 0, 1, 1, 9, 9], device=device)
    found = call(parents=parents)
    with use_reference():
        torch.testing.assert_close(found, call(parents=parents), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window must be at least 1"),
        ({"window": 4, "causal": False}, "window needs causal=True; soft_cap, sinks and key_ranges"),
        ({"soft_cap": -1.0}, "soft_cap must be"),
        ({"sinks": torch.zeros(HEADS + 1)}, "sinks"),
        ({"key_ranges": torch.zeros(4, dtype=torch.int32)}, "key_ranges"),
        ({"parents": torch.arange(4), "causal": False}, "parents needs causal=True"),
        ({"parents": torch.arange(4), "key_ranges": torch.zeros(4, 2).int()}, "parents cannot .* key_ranges"),
        ({"parents": torch.arange(4), "cu_prompts": torch.arange(2)}, "parents cannot .* cu_prompts"),
    ],
)
def test_wrong_masks_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        ops.attention(**packed("cpu", requests=[(4, 4)]).arguments, **options)
