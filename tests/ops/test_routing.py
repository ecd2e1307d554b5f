"""What the shared cases cannot show about routing: transformers' own routers, odd logits and bad settings."""

import math

import pytest
import torch
from transformers import AutoConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

from truewarp import ops
from truewarp.ops.dispatch import use_reference
from truewarp.ops.routing.reference import SCORES
from truewarp.ops.verification import gradients
from truewarp.ops.verification.suite import Draw, poisoned_allocations
from truewarp.ops.verification.trials import suites

DEEPSEEK = {"score": "sigmoid", "renormalize": True, "scale": 2.5, "groups": 8, "top_groups": 4}


@pytest.mark.parametrize(
    ("model_type", "kind", "changes", "options"),
    [
        ("qwen3_moe", Qwen3MoeTopKRouter, {"norm_topk_prob": False}, {}),
        ("qwen3_moe", Qwen3MoeTopKRouter, {"norm_topk_prob": True}, {"renormalize": True}),
        ("mixtral", MixtralTopKRouter, {}, {"renormalize": True}),
        ("deepseek_v3", DeepseekV3TopkRouter, {}, DEEPSEEK),
    ],
)
def test_route_matches_transformers(device, model_type, kind, changes, options):
    draw, config = Draw(device, torch.float32), AutoConfig.for_model(model_type, **changes)
    router = kind(config).to(device)
    router.weight.data = draw.normal(*router.weight.shape, scale=config.hidden_size**-0.5)
    if model_type == "deepseek_v3":
        options = options | {"bias": router.e_score_correction_bias.copy_(draw.normal(256, scale=0.2))}
    logits, *theirs = router(draw.normal(100, config.hidden_size))
    ours = ops.route(logits, config.num_experts_per_tok, **options)

    # DeepSeek's experts come in no order, so the weights are compared in their experts' columns.
    spread = [torch.zeros_like(logits).scatter(1, ids.long(), weights) for weights, ids in (ours, theirs)]
    torch.testing.assert_close(*spread)
    upstream = draw.normal(*logits.shape)
    torch.testing.assert_close(*(torch.autograd.grad(each, router.weight, upstream, True) for each in spread))


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("groups", [1, 4])
def test_ties_go_to_the_lower_id(device, score, groups):
    logits = torch.zeros(2, 64, device=device)
    logits[0, ::2], logits[1, [63, 40, 41]] = -0.0, 1.0
    ids = ops.route(logits, 4, score=score, groups=groups, top_groups=min(groups, 3))[1]
    assert ids.tolist() == [[0, 1, 2, 3], [40, 41, 63, 0]]


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("options", [{}, {"renormalize": True}, {"groups": 4, "top_groups": 2}], ids=str)
def test_odd_logits_still_give_distinct_ids(device, score, options):
    draw = Draw(device, torch.float32)
    logits = draw.choice([math.nan, -math.nan, math.inf, -math.inf, -200.0, 0.0, 200.0], 60 * 16).view(60, 16)
    logits[20:] = logits[20:].nan_to_num(0, math.inf, -math.inf)
    logits[40:].clamp_(max=200)
    logits[0], logits[1], logits[2] = math.nan, -math.inf, -200
    weights, ids = ops.route(logits, 8, score=score, **options)
    assert all(len(set(row) & set(range(16))) == 8 for row in ids.tolist())
    assert weights[logits.isnan().any(1)].isnan().any(1).all()
    with use_reference():
        torch.testing.assert_close(
            (weights, ids), ops.route(logits, 8, score=score, **options), equal_nan=True
        )


def test_replicas_share_an_experts_load_and_counts_add_up(device):
    logits = Draw(device, torch.bfloat16).normal(3000, 3)
    replicas = torch.tensor([[0, 3, 2000], [1, -1, 4], [-1, -1, -1]], dtype=torch.int32, device=device)
    counts = torch.ones(2001, 2, dtype=torch.int64, device=device)
    weights, ids = ops.route(logits, 3, replicas=replicas, counts=counts[:, 0])
    assert torch.equal(weights, ops.route(logits, 3)[0])
    assert torch.equal(counts[:, 0] - 1, torch.bincount(ids[ids >= 0]))
    assert counts[[1, 2, 4], 0].tolist() == [3001, 1, 1]
    assert ((counts[[0, 3, 2000], 0] - 1000).abs() < 150).all()
    assert (counts[:, 1] == 1).all()

    too_few = torch.zeros(4, dtype=torch.int64, device=device)
    torch.compile(ops.route, fullgraph=True, backend="aot_eager")(
        logits, 3, replicas=replicas, counts=too_few[:2]
    )
    assert too_few.tolist() == [counts[0, 0] - 1, 3000, 0, 0]


def test_a_dropped_copy_has_no_gradient():
    call = suites()["permute"].call(
        Draw("cpu", torch.float32), rows=37, width=20, experts=7, top_k=3, stray=2
    )
    assert list(gradients.faults(call)) == []


def test_combine_undoes_permute_and_reads_no_other_row(device):
    x = Draw(device, torch.bfloat16).normal(3, 8)
    experts = torch.tensor([[2, 0], [2**40, 2], [0, -1]], device=device)
    rows, offsets, places = ops.permute(x, experts, 4)
    assert (offsets.tolist(), places.tolist()) == ([0, 2, 2, 4, 4], [[2, 0], [-1, 3], [1, -1]])
    assert torch.equal(rows, torch.cat([x[[0, 2, 0, 1]], 0 * x[:2]]))
    rows[4:] = math.nan
    weights = torch.tensor([[0.5, 0.5], [math.nan, 1], [1, math.inf]], device=device)
    assert torch.equal(ops.combine(rows, places, weights), x)


@pytest.mark.parametrize("shape", [(0, 2), (3, 0)])
def test_permute_without_copies_still_has_offsets(device, shape):
    x, experts = torch.ones(shape[0], 8, device=device), torch.zeros(shape, dtype=torch.int32, device=device)
    with poisoned_allocations():
        rows, offsets, places = ops.permute(x, experts, 3)
        total = ops.combine(rows, places, places.float())
    assert (rows.shape, offsets.tolist()) == ((0, 8), [0] * 4)
    assert torch.equal(total, 0 * x)


@pytest.mark.gpu
def test_rows_past_two_to_the_31_elements():
    draw = Draw("cuda", torch.bfloat16)
    x = draw.normal(2**14 + 1, 2**14)
    rows, _, places = ops.permute(x, draw.integers(0, 64, len(x), 8), 64)
    assert rows.numel() > 2**31
    assert torch.equal(ops.combine(rows, places, torch.full(places.shape, 1 / 8, device="cuda")), x)


@pytest.mark.parametrize(
    ("operator", "name", "value"),
    [
        ("route", "logits", torch.zeros(2, 1025)),
        ("route", "top_k", 0),
        ("route", "top_k", 33),
        ("route", "score", "relu"),
        ("route", "scale", math.nan),
        ("route", "bias", torch.zeros(63)),
        ("route", "groups", 3),
        ("route", "groups", 64),
        ("route", "top_groups", 2),
        ("route", "replicas", torch.zeros(64, 0, dtype=torch.int32)),
        ("route", "counts", torch.zeros(64)),
        ("route", "out", torch.zeros(37, 6)),
        ("permute", "experts", torch.zeros(36, 4, dtype=torch.int32)),
        ("permute", "expert_count", 1025),
        ("combine", "weights", torch.zeros(37, 7)),
        ("combine", "shared", torch.zeros(37, 576)),
    ],
)
def test_a_wrong_size_or_setting_is_named(operator, name, value):
    suite = suites()[operator]
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b"):
        suite.call(Draw("cpu", torch.bfloat16), **suite.cases[0].parameters)(**{name: value})


def test_top_k_must_fit_in_the_best_groups():
    with pytest.raises(ValueError, match="top_k must be at least 1 and at most 4, not 5"):
        ops.route(torch.zeros(1, 16), 5, groups=8, top_groups=2)
