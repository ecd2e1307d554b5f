"""The linear attentions against transformers and each other, and on bad input."""

import inspect

import pytest
import torch

from truewarp.ops import gpu
from truewarp.ops.verification import accuracy
from truewarp.ops.verification.invariance import difference
from truewarp.ops.verification.suite import Draw
from truewarp.ops.verification.trials import suites

RULES = {"gated_delta_rule": {"normalize": True}, "lightning_attention": {}}
rules = pytest.mark.parametrize("rule", RULES)
forms = pytest.mark.parametrize("form", ["recurrent", "chunked"])


def _call(rule, device="cpu", dtype=torch.bfloat16, **parameters):
    return suites()[rule].call(Draw(device, dtype), **RULES[rule] | {"spare_slots": 0} | parameters)


def _distance(got, expected):
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()


@forms
def test_the_delta_rule_is_that_of_qwen3_next(device, form):
    modeling = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    theirs = getattr(modeling, f"torch_{form.removesuffix('ed')}_gated_delta_rule")
    dtype, tolerance = (torch.float32, 2e-6) if form == "recurrent" else (torch.float16, 1e-3)
    call = _call("gated_delta_rule", device, dtype, lengths=[100], heads=(2, 4), form=form)
    # Older releases leave it to their layer to repeat the key heads.
    repeated = call.map(lambda heads: heads.repeat_interleave(2, 1), ["q", "k"])
    # Where fla-core is installed, the decorator would hand the call to it.
    out, state = inspect.unwrap(theirs)(
        *(repeated[name][None].float() for name in ("q", "k", "v", "log_decay", "beta")),
        initial_state=call["states"].mT.clone(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    assert max(map(_distance, call(), (out[0], state.mT))) < tolerance


def test_lightning_attention_is_attention_with_decaying_weights_and_no_softmax(device):
    call = _call("lightning_attention", device, torch.float32, lengths=[40], heads=(2, 2), scale=0.5)
    q, k, v = (call[name].double().transpose(0, 1) for name in "qkv")
    places = torch.arange(40, device=device)
    weights = (call["log_decay"].double()[:, None, None] * (places[:, None] - places)).exp().tril()
    out, _ = call(states=torch.zeros_like(call["states"]))
    assert _distance(out, (0.5 * q @ k.mT * weights @ v).transpose(0, 1)) < 1e-6


@rules
def test_the_forms_agree_in_float64(rule):
    call = _call(rule, lengths=[70, 3], form="chunked")
    assert max(map(_distance, accuracy.exact(call), accuracy.exact(call.replace(form="recurrent")))) < 1e-12


@rules
@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 5e-3), (torch.float16, 7e-4)], ids=str)
def test_the_forms_differ_by_no_more_than_the_docs_say(device, rule, dtype, limit):
    sizes = {"lengths": [200]} if device == "cpu" else {"lengths": [8192], "heads": (16, 32)}
    call = _call(rule, device, dtype, **sizes)
    assert 0 < max(map(_distance, call(form="chunked"), call(form="recurrent"))) < limit


@rules
@forms
def test_nan_and_skipped_slots_reach_no_other_request(device, rule, form):
    call = _call(rule, device, lengths=[5, 9, 3], form=form)
    (out, states), others = call(), torch.tensor([*range(5), 14, 15, 16])
    for tensor in call.tensors():
        if len(tensor) == 17:
            tensor[5:14] = torch.nan
    spoiled, kept = int(call["slots"][1]), call["slots"][[0, 2]]
    for slot in (spoiled, -1, -7, 3, 2**31 - 1):
        call["slots"][1] = slot
        got, got_states = call()
        assert difference([got[others], got_states[kept]], [out[others], states[kept]]) is None
        if slot == spoiled:
            assert got[5:14].isnan().all()
        else:
            assert not got[5:14].any()
            assert torch.equal(got_states[spoiled], call["states"][spoiled])


@rules
@forms
def test_offsets_are_clamped_and_only_the_requests_rows_of_out_are_written(device, rule, form):
    call = _call(rule, device, lengths=[5, 9], form=form)
    expected = call()
    assert difference(call(cu_seqlens=torch.tensor([-9, 5, 2**40], device=device)), expected) is None
    whole = torch.full((14, 2, 2, 128), 7.0, dtype=torch.bfloat16, device=device)
    call(cu_seqlens=torch.tensor([0, 5, 2], device=device), out=whole[:, :, 0])
    assert difference([whole[:5, :, 0]], [expected[0][:5]]) is None
    assert (whole[5:] == 7).all() and (whole[:, :, 1] == 7).all()


@pytest.mark.gpu
@rules
@forms
def test_a_slot_past_2_to_the_31_elements(rule, form):
    call = _call(rule, "cuda", lengths=[70], form=form)
    pool = torch.empty(2**16 + 1, 2, 128, 128, device="cuda")
    pool[-1] = call["states"][0]
    out, _ = call.replace(states=pool, slots=call["slots"] + 2**16).invoke()
    assert difference([out, pool[-1:]], call()) is None


@pytest.mark.trials(where=lambda trial: trial.suite.name in RULES and trial.device.type == "cuda")
@pytest.mark.trials(where=lambda trial: trial.case.name == "chunked many requests")
def test_the_scan_for_other_architectures(trial, monkeypatch):
    monkeypatch.setattr(gpu, "describe", lambda device: gpu.Gpu(multiprocessors=108, is_hopper=False))
    assert trial.run().failures == []


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"dims": (96, 128)}, "q has heads of size 96; the supported sizes are 64, 128$"),
        ({"dims": (64, 32)}, "v has heads of size 32; the supported sizes are 64, 128, 256"),
        ({"heads": (2, 3)}, "v has 3 heads, which is no positive multiple of the 2 of q"),
        ({"form": "parallel"}, "form must be 'chunked' or 'recurrent'"),
        ({"form": "chunked", "dtype": torch.float32}, "q must be bf16 or fp16 in the chunked form"),
        ({"scale": torch.inf}, "scale must be finite"),
    ],
)
def test_what_is_unsupported_is_named(parameters, message):
    with pytest.raises((TypeError, ValueError), match=message):
        _call("gated_delta_rule", lengths=[2], **parameters)()


@rules
def test_gradients_are_refused(rule):
    call = _call(rule, lengths=[2])
    call["log_decay"].requires_grad_()
    with pytest.raises(ValueError, match=r"log_decay requires grad, but .* no backward"):
        call()
