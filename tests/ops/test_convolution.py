import pytest
import torch

from truewarp import ops
from truewarp.ops.verification.invariance import difference
from truewarp.ops.verification.suite import Draw
from truewarp.ops.verification.trials import suites


def _call(device, **sizes):
    return suites()["causal_conv1d"].call(Draw(device, torch.float32), **{"channels": 64} | sizes)


@pytest.mark.parametrize("width", [2, 3, 4])
def test_prefill_and_decode_agree_with_qwen3_next(device, width):
    theirs = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    draw = Draw(device, torch.float32)
    x, weight, bias = draw.normal(2, 12, 40), draw.normal(40, width), draw.normal(40)
    states, slots = x.new_zeros(2, width - 1, 40), torch.arange(2, device=device)

    def check(tokens, function, *state):
        offsets = torch.arange(3, device=device) * tokens.shape[1]
        ours = ops.causal_conv1d(tokens.flatten(0, 1), weight, states, slots, offsets, bias=bias)
        expected = function(tokens.mT.cpu(), *state, weight.cpu(), bias.cpu(), activation="silu")
        torch.testing.assert_close(ours.view(tokens.shape).cpu(), expected.mT)

    check(x[:, :10], theirs.causal_conv1d_fn)
    their_state = x[:, 10 - width : 10].mT.cpu().clone()
    for token in x[:, 10:].split(1, 1):
        check(token, theirs.causal_conv1d_update, their_state)
        assert torch.equal(states.cpu(), their_state.mT[:, 1:])


@pytest.mark.parametrize("slot", [-1, -7, 5, 2**40])
def test_a_slot_outside_the_states_gives_zeros_and_changes_nothing(device, slot):
    call = _call(device, lengths=[2, 20, 5])
    usual, slots = call(), call["slots"].long()
    own, slots[1] = int(slots[1]), slot
    usual[0][2:22], usual[1][own] = 0, call["states"][own]
    assert difference(call(slots=slots), usual) is None


def test_offsets_past_either_end_are_clamped(device):
    call = _call(device, lengths=[9, 20, 0])
    offsets = torch.tensor([-(2**40), 9, 30, 2**40], device=device)
    assert difference(call(cu_seqlens=offsets), call()) is None


@pytest.mark.parametrize("width", [2, 3, 4])
def test_nan_reaches_only_the_tokens_whose_filter_covers_it(device, width):
    call = _call(device, lengths=[17, 9], width=width)
    call["x"][[5, 16]] = torch.nan
    assert call()[0].isnan().any(1).nonzero().flatten().tolist() == [*range(5, 5 + width), 16]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "weight",
            lambda weight: weight.repeat(1, 2),
            "weight has width 8; the supported widths are 2, 3, 4",
        ),
        ("states", lambda states: states.mT, "states must have shape"),
        ("states", lambda states: states[:1].expand(3, -1, -1), "states is an expanded view"),
        ("states", lambda _: None, "slots was given without states"),
        ("slots", lambda _: None, "slots must be a tensor"),
        ("slots", lambda slots: slots[1:], "slots must have shape"),
        ("cu_seqlens", lambda offsets: offsets[:0], "cu_seqlens is empty"),
        ("weight", torch.Tensor.requires_grad_, "weight requires grad"),
    ],
)
def test_what_does_not_fit_is_named(name, change, message):
    call = _call("cpu", lengths=[3, 4])
    with pytest.raises((TypeError, ValueError), match=message):
        call(**{name: change(call[name])})


def test_out_may_not_be_x():
    call = _call("cpu", lengths=[3, 4])
    with pytest.raises(ValueError, match="out shares memory"):
        call(out=call["x"])
