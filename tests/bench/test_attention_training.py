import dataclasses

import pytest
import torch

from truewarp.bench import attention_training, timing, workloads
from truewarp.bench.results import Ceilings
from truewarp.errors import TruewarpError
from truewarp.ops.dispatch import Operator


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(timing, "_MAX_COPIES", {"cpu": 2, "cuda": 2})
    monkeypatch.setattr(timing, "_ROUNDS", {"cpu": 1, "cuda": 1})


def _measure(shape, device):
    (workload,) = (each for each in workloads.attention_training_workloads() if each.shape == shape)
    requests = [(16, 16)] * len(workload.parameters["requests"])
    sizes = {"requests": requests, "heads": (8, 2), "max_seqlen_q": 16, "max_seqlen_k": 16}
    small = dataclasses.replace(workload, parameters=workload.parameters | sizes)
    return attention_training.measure(small, torch.empty(0, device=device).device, Ceilings(1e9, 1e9))


@pytest.mark.parametrize(
    ("shape", "peer"),
    [
        ("Qwen3-8B 4x4096 with backward", workloads.DETERMINISTIC_FLASH),
        ("Qwen3-8B shared prompt 4096 + 8x256 forward", workloads.UNSHARED),
        ("Qwen3-8B shared prompt 4096 + 8x256 with backward", workloads.UNSHARED),
    ],
)
def test_the_peer_of_each_bar_agrees_and_is_timed(device, shape, peer):
    assert _measure(shape, device).ratio_against(peer) > 0
    assert not torch.are_deterministic_algorithms_enabled()


def test_wrong_gradients_are_not_timed(monkeypatch):
    right = Operator.gradients
    monkeypatch.setattr(Operator, "gradients", lambda *given: [1.2 * each for each in right(*given)])
    with pytest.raises(TruewarpError, match="no peer confirms"):
        _measure("Qwen3-8B 4x4096 with backward", "cpu")


def test_a_continuations_work_includes_its_prompts_keys():
    sizes = {"requests": [(3, 3), (2, 2), (1, 1)], "prompts": [0, 2], "heads": (4, 2), "dim": 8}
    assert workloads.matrix_flops(workloads.Workload("attention", "", sizes)) == 4 * (6 + 4 + 5 + 1) * 4 * 8


def _in_float64(q, k, v, upstream):
    """One request's output and gradients, for one head of keys."""
    q, k, v = leaves = [x.double().requires_grad_() for x in (q, k, v)]
    heads = (x.transpose(0, 1).expand(q.shape[1], -1, -1) for x in leaves)
    out = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(0, 1)
    return out, *torch.autograd.grad(out, leaves, upstream.double())


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["Qwen3-8B 16x1024", "Qwen3-0.6B 4x4096"])
def test_each_head_of_a_timed_shape_is_near_float64(shape):
    """The benchmark's own comparison has to allow for the peers' error."""
    (workload,) = (each for each in workloads.attention_training_workloads() if shape in each.shape)
    call = workload.call(torch.device("cuda", 0))
    upstream, length = call.draw.normal(*call["q"].shape), call["max_seqlen_k"]
    ours = attention_training._with_backward(type(call).invoke, upstream, call)

    def last_group(x):
        return x[-length:, -x.shape[1] // call["k"].shape[1] :]

    exact = _in_float64(*map(last_group, (call["q"], call["k"], call["v"], upstream)))
    for mine, truth in zip(map(last_group, ours), exact, strict=True):
        sizes, errors = truth.norm(dim=-1), (mine - truth).norm(dim=-1)
        assert (errors <= 2**-5 * (sizes + sizes.mean())).all()
