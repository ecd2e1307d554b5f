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
