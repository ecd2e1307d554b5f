"""What the shared checks leave out of latent attention."""

import copy
import dataclasses

import pytest
import torch

from truewarp import ops
from truewarp.ops import gpu
from truewarp.ops.verification.accuracy import exact, judge, plain
from truewarp.ops.verification.invariance import difference
from truewarp.ops.verification.suite import Draw
from truewarp.ops.verification.trials import suites

# Some of these look valid once cut to 32 bits.
_WILD = [-1, 2**31, 2**32 + 1, -(2**32) + 1, 2**62, -(2**63), 2**63 - 1]


def _call(device, requests=((1, 70), (5, 5), (2, 1100)), **parameters):
    return suites()["latent_attention"].call(Draw(device, torch.bfloat16), requests=requests, **parameters)


def _absorbed(module, hidden, cos_sin, cache, chunks):
    """Run a transformers module's weights on one request, a chunk at a time, as an engine would."""
    heads, plain_width, device = module.num_heads, module.qk_nope_head_dim, hidden.device
    up_keys, up_values = module.kv_b_proj.weight.unflatten(0, (heads, -1)).split(plain_width, 1)
    positions, page_size = torch.arange(len(hidden), device=device), cache.shape[1]
    pages = torch.arange(len(cache), device=device).flip(0)

    q = module.q_b_proj(module.q_a_layernorm(module.q_a_proj(hidden))).unflatten(1, (heads, -1))
    latent, rotary = module.kv_a_proj_with_mqa(hidden).split([512, 64], 1)
    q_rotary, rotary = ops.rope(q[..., plain_width:], rotary[:, None], positions, cos_sin, interleaved=True)
    q = torch.cat([torch.einsum("thd,hdc->thc", q[..., :plain_width], up_keys), q_rotary], 2)
    latent, attended = module.kv_a_layernorm(latent), []
    for rows in positions.split(chunks):
        slots = pages[rows // page_size] * page_size + rows % page_size
        ops.write_latent(latent[rows], rotary[rows, 0], cache, slots)
        offsets = torch.tensor([0, len(rows)], device=device)
        attended.append(
            ops.latent_attention(q[rows], cache, offsets, rows[-1:] + 1, pages[None], scale=module.scaling)
        )
    return module.o_proj(torch.einsum("thc,hdc->thd", torch.cat(attended), up_values).flatten(1))


@torch.no_grad()
@pytest.mark.parametrize(("format", "error"), [(None, 0.003), ("int8", 0.03), ("fp8", 0.1)])
def test_absorbed_weights_give_deepseek_v3s_attention(device, format, error):
    deepseek = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
    sizes = {"hidden_size": 96, "q_lora_rank": 48, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = deepseek.DeepseekV3Config(**sizes, attn_implementation="eager")
    module, draw = (
        deepseek.DeepseekV3Attention(config, 0).to(device, torch.float16),
        Draw(device, torch.float16),
    )
    for weight in module.parameters():
        weight.copy_(draw.normal(*weight.shape, scale=weight.shape[1] ** -0.5 if weight.dim() == 2 else 1.3))
    hidden, positions = draw.normal(90, 96), torch.arange(90, device=device)

    wide = hidden.float()[None]
    angles = deepseek.DeepseekV3RotaryEmbedding(config).to(device)(wide, positions[None])
    future = torch.full((90, 90), -torch.inf, device=device).triu(1)
    expected = copy.deepcopy(module).float()(wide, angles, future[None, None])[0][0]

    cache = draw.poison(7, 16, 576)
    cache = ops.quantize(cache, format, block=(1, 128)) if format else cache
    cos_sin = torch.cat([each[0, :, :32] for each in angles], 1)
    got = _absorbed(module, hidden, cos_sin, cache, [70, 15, 3, 1, 1])
    assert (got - expected).norm() < error * expected.norm()


def test_wild_pages_and_lengths_are_clamped(device):
    call = _call(device, [(1, 70)] * len(_WILD))
    call = call.replace(cache=call["cache"].nan_to_num())
    wild = torch.tensor(_WILD, device=device)
    table = torch.cat([wild[:, None], call["page_table"]], 1)
    for varied in (call.replace(page_table=table), call.replace(kv_lengths=wild)):
        for outputs in zip(varied(), plain(varied), exact(varied), strict=True):
            assert judge(*outputs)[1] is None


def test_wild_offsets_stay_inside_the_output(device):
    call = _call(device)
    for _ in range(8):
        fenced = call.draw.poison(3, 8, 16, 512)
        call(cu_seqlens_q=call.draw.choice([*_WILD, 0, 2, 8, 17], 4), out=fenced[1].zero_())
        assert fenced[::2].isnan().all()


def test_queries_of_no_request_give_zeros(device):
    call = _call(device)
    q = torch.cat([call["q"][:3], call["q"], call["q"][:5]])
    out, lse = call(q=q, cu_seqlens_q=call["cu_seqlens_q"] + 3)
    assert difference((out[3:-5], lse[3:-5]), call()) is None
    for rows in (slice(3), slice(-5, None)):
        assert (out[rows] == 0).all()
        assert (lse[rows] == -torch.inf).all()


@pytest.mark.gpu
def test_one_graph_serves_any_lengths():
    call = _call("cuda", [(2, 9000)] * 4, heads=128)
    call.invoke()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = call.invoke()
    for offsets, lengths in [([0, 1, 1, 7, 8], [9000, 0, 70, 1]), ([0, 8, 8, 8, 8], [4097, 5, 5, 5])]:
        call["cu_seqlens_q"].copy_(torch.tensor(offsets))
        call["kv_lengths"].copy_(torch.tensor(lengths))
        graph.replay()
        assert difference(replayed, call()) is None


@pytest.mark.gpu
@pytest.mark.parametrize("is_hopper", [True, False])
def test_a_page_past_two_to_the_31_elements(is_hopper, monkeypatch):
    described = gpu.describe(torch.device("cuda", 0))
    monkeypatch.setattr(
        gpu, "describe", lambda _: described._replace(is_hopper=described.is_hopper and is_hopper)
    )
    call = _call("cuda")
    far = call["cache"].new_empty(2**31 // (16 * 576) + 1 + len(call["cache"]), 16, 576)
    skipped, rows = len(far) - len(call["cache"]), call["cache"].flatten(0, 1)
    ops.write_latent(rows[:, :512], rows[:, 512:], far, torch.arange(len(rows), device="cuda") + 16 * skipped)
    assert difference(call(cache=far, page_table=call["page_table"] + skipped), call()) is None


@pytest.mark.trials(
    where=lambda trial: (
        trial.device.type == "cuda"
        and trial.suite.function is ops.latent_attention
        and trial.case.name in ("mixed", "int8", "a prompt in fp8")
    )
)
def test_the_kernel_for_other_architectures(trial, monkeypatch):
    monkeypatch.setattr(gpu, "describe", lambda device: gpu.Gpu(multiprocessors=108, is_hopper=False))
    failures = trial.run().failures
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda call: {"q": call["q"][..., :192]}, r"^q must have shape \[tokens, heads, 576\]"),
        (lambda call: {"q": call["q"].float()}, "^q must have dtype torch.bfloat16 or torch.float16"),
        (lambda call: {"cache": call["cache"][:0]}, "^cache has no slot"),
        (lambda call: {"cache": ops.quantize(call["cache"], "mxfp4")}, "^cache must be in int8 or fp8"),
        (lambda call: {"cache": ops.quantize(call["cache"], "int8", zeros=True)}, "without zeros"),
        (lambda call: {"cache": ops.quantize(call["cache"], "fp8", block=(1, 32))}, r"\(1, 64\) or"),
        (
            lambda call: {"cache": dataclasses.replace(ops.quantize(call["cache"], "fp8"), dtype=torch.half)},
            "^cache must have dtype torch.bfloat16",
        ),
        (lambda call: {"kv_lengths": call["kv_lengths"][1:]}, "^kv_lengths"),
        (lambda call: {"scale": 0.0}, "^scale"),
    ],
)
def test_what_is_unsupported_is_named(change, message):
    call = _call("cpu", [(1, 5)])
    with pytest.raises((TypeError, ValueError), match=message):
        call(**change(call))
