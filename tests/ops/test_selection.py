"""top_k, sparse attention and DeepSeek-V4's cache write against code written elsewhere, and on bad input."""

import pytest
import torch
from torch.nn import functional
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek

from truewarp import ops
from truewarp.ops.verification.invariance import difference
from truewarp.ops.verification.suite import Draw
from truewarp.ops.verification.trials import suites
from truewarp.ops.verification.views import reordered


def _distance(ours, theirs):
    return (ours.float() - theirs).norm() / theirs.norm()


def _sparse_call(device, **changes):
    parameters = {"requests": [(1, 70), (5, 33), (2, 150)], "choices": 20} | changes
    return suites()["sparse_attention"].call(Draw(device, torch.bfloat16), **parameters)


def test_top_k_chooses_what_torch_does(device):
    scores = Draw(device, torch.float32).permutation(2 * 300 * 300).view(2, 300, 300) - 1e5
    lengths = torch.arange(1, 301, device=device).expand(2, -1)
    masked = scores.masked_fill(torch.arange(300, device=device) >= lengths[..., None], -torch.inf)
    best, columns = masked.topk(64)
    theirs = columns.masked_fill(best == -torch.inf, -1)
    for ours in (ops.top_k(scores, 64, lengths=lengths), ops.top_k(masked, 64)):
        assert torch.equal(ours.sort().values.long(), theirs.sort().values)


def test_top_k_orders_by_column_and_pads(device):
    scores = torch.tensor([[0.0, torch.nan, 7, -0.0, 0, torch.inf], [-torch.inf, 1, torch.nan, -9, 8, 8]])
    found = ops.top_k(scores.to(device), 4, lengths=torch.tensor([6, 4], device=device))
    assert found.tolist() == [[0, 2, 3, 5], [1, 3, -1, -1]]


@pytest.mark.parametrize(("block", "by_head"), [(1, False), (1, True), (128, True)])
def test_sparse_attention_is_torchs_attention_under_a_mask(block, by_head, device):
    draw, queries, keys = Draw(device, torch.bfloat16), 9, 640
    q, k, v = draw.normal(queries, 8, 64), draw.normal(keys, 2, 64), draw.normal(keys, 2, 64)
    chosen = ops.top_k(draw.normal(queries, 2 if by_head else 1, keys // block), 3 if block > 1 else 100)
    positions = torch.arange(keys, device=device)
    mask = (positions // block == chosen[..., None]).any(2) & (positions <= positions[-queries:, None, None])
    theirs = functional.scaled_dot_product_attention(
        *(x.float().transpose(0, 1) for x in (q, k, v)),
        mask.transpose(0, 1).repeat_interleave(8 // mask.shape[1], 0),
        enable_gqa=True,
    ).transpose(0, 1)

    pages = draw.permutation(keys // 16)
    caches = (x.view(-1, 16, 2, 64)[pages] for x in (k, v))
    request = positions.new_tensor([0, queries]), positions.new_tensor([keys]), pages.argsort()[None]
    ours = ops.sparse_attention(q, *caches, *request, chosen if by_head else chosen[:, 0], block=block)
    assert _distance(ours, theirs) < 2**-7


@pytest.mark.parametrize(("format", "tolerance"), [(None, 2**-6), ("fp8", 2**-4)])
def test_deepseek_v4_attends_to_what_its_write_stored(format, tolerance, device):
    draw, tokens, heads = Draw(device, torch.bfloat16), 48, 4
    q, latent, sinks = (
        draw.normal(tokens, heads, 512, scale=3.0),
        draw.normal(tokens, 512),
        draw.normal(heads),
    )
    positions, table = torch.arange(tokens, device=device), ops.rope_table(tokens, 64, device=device)
    chosen = ops.top_k(draw.normal(tokens, tokens), 16, lengths=positions + 1)

    cos, sin = deepseek.DeepseekV4RotaryEmbedding(DeepseekV4Config()).to(device)(
        table, positions[None], "main"
    )
    query = deepseek.DeepseekV4UnweightedRMSNorm()(q.float().transpose(0, 1)[None])
    query, kv = (deepseek.apply_rotary_pos_emb(x, cos, sin) for x in (query, latent.float()[None, None]))
    mask = (positions == chosen[..., None]).any(1).float().log()[None, None]
    layer = torch.nn.Module().eval()
    layer.num_key_value_groups, layer.sinks = heads, sinks.float()
    theirs, _ = deepseek.eager_attention_forward(
        layer, query, kv, kv, mask, scaling=512**-0.5, s_aux=layer.sinks
    )

    cache = q.new_zeros(3, 16, 576)
    cache = ops.quantize(cache, format, block=(1, 64)) if format else cache
    rotated = ops.rope_write_latent(q, latent, positions, table, cache, positions)
    request = positions.new_tensor([0, tokens]), positions.new_tensor([tokens]), positions[None, :3]
    out, lse = ops.sparse_attention(rotated, cache, None, *request, chosen, scale=512**-0.5, return_lse=True)
    assert _distance(out * (lse - sinks).sigmoid()[..., None], theirs[0]) < tolerance


def test_keys_that_are_not_chosen_are_not_read(device):
    call = _sparse_call(device, requests=[(1, 150)])
    kept = call["chosen"][(call["chosen"] >= 0) & (call["chosen"] < 150)].long()
    places = call["page_table"][0, kept // 16], kept % 16
    poisoned = {name: torch.full_like(call[name], torch.nan) for name in ("k_cache", "v_cache")}
    for name, cache in poisoned.items():
        cache[places] = call[name][places]
    assert difference(call(**poisoned), call()) is None


@pytest.mark.parametrize("options", [{}, {"by_head": True}, {"by_head": True, "block": 8, "choices": 4}])
def test_caches_may_have_any_stride_order_that_they_share(options, device):
    call = _sparse_call(device, **options)
    for order in ((0, 2, 1, 3), (2, 0, 1, 3), (1, 2, 0, 3), (0, 2, 3, 1)):
        caches = {name: reordered(call[name], order) for name in ("k_cache", "v_cache")}
        assert difference(call(**caches), call()) is None, order
    with pytest.raises(ValueError, match="must be arranged alike"):
        call(k_cache=reordered(call["k_cache"], (0, 2, 1, 3)))


def test_a_cache_in_another_format_is_told_the_supported_ones():
    call = _sparse_call("cpu")
    caches = {name: ops.quantize(call[name].nan_to_num(), "nvfp4") for name in ("k_cache", "v_cache")}
    with pytest.raises(TypeError, match="k_cache must be in int8 or fp8 or uint4, not in nvfp4"):
        call(**caches)


@pytest.mark.parametrize("block", [1, 8])
def test_repeated_choices_and_wild_offsets_stay_inside_their_tensors(block, device):
    """Such a batch has no right answer, but a read of the NaN around a cache would show."""

    def fenced(cache):
        return torch.stack([cache * torch.nan, cache.nan_to_num(), cache * torch.nan])[1]

    call = _sparse_call(device, block=block).map(fenced, ["k_cache", "v_cache"])
    wild = [-1, 0, 2, 4, 8, 18, 2**31, 2**32 + 1, 2**63 - 1, -(2**63)]
    for name in ("chosen", "cu_seqlens_q", "kv_lengths", "page_table") * 3:
        out, _ = call(**{name: call.draw.choice(wild, call[name].numel()).view(call[name].shape)})
        assert out.isfinite().all(), name


@pytest.mark.parametrize(
    ("operator", "name", "value"),
    [
        ("top_k", "k", 0),
        ("top_k", "k", 2.0),
        ("top_k", "lengths", lambda lengths: lengths[1:]),
        ("sparse_attention", "q", lambda q: q[..., 1:]),
        ("sparse_attention", "v_cache", lambda cache: cache[1:]),
        ("sparse_attention", "v_cache", lambda cache: ops.quantize(cache, "fp8")),
        ("sparse_attention", "chosen", lambda chosen: chosen[1:]),
        ("sparse_attention", "chosen", lambda chosen: chosen[:, None].expand(-1, 6, -1)),
        ("sparse_attention", "block", 0),
        ("rope_write_latent", "q", lambda q: q[..., 64:]),
        ("rope_write_latent", "cos_sin", lambda table: table[:, :32]),
        ("rope_write_latent", "eps", -1.0),
    ],
)
def test_a_wrong_size_or_setting_is_named(operator, name, value):
    suite = suites()[operator]
    call = suite.call(Draw("cpu", torch.bfloat16), **suite.cases[0].parameters)
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b"):
        call(**{name: value(call[name]) if callable(value) else value})
