import dataclasses

import pytest
import torch

from truewarp.bench import training, workloads
from truewarp.errors import TruewarpError
from truewarp.models.synthetic import QWEN3_0_6B, random_decoder

_SMALL = dataclasses.replace(
    QWEN3_0_6B, layers=2, hidden_size=128, intermediate_size=256, vocab_size=1024, context_length=256
)


@pytest.mark.parametrize("ours", [training._ours, training._patched, training._patched_with_labels])
def test_every_side_has_one_loss(ours):
    model = random_decoder(_SMALL, device="cpu", dtype=torch.float32)
    tokens = torch.randint(1024, (2, 9), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(*(side(model, tokens)[1]() for side in (ours, training._stock)))


def test_a_side_that_learns_less_is_not_timed():
    training.check_losses([12.0, 11.01], [12.0, 11.0])
    with pytest.raises(TruewarpError, match="should fall together"):
        training.check_losses([12.0, 11.2], [12.0, 11.0])


@pytest.mark.gpu
def test_a_small_step_is_measured(monkeypatch):
    monkeypatch.setitem(workloads.GPU_MODELS, "small", _SMALL)
    row = training.measure(workloads.Batch("small", 4, 128), torch.device("cuda", 0))
    assert row.peers.keys() == {workloads.TRAINING_PEER}
    assert min(row.facts.values()) > 0
