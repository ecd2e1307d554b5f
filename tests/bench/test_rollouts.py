import dataclasses
import importlib.util

import pytest
import torch

from truewarp.bench import rollouts, workloads
from truewarp.bench.peers import decoder
from truewarp.bench.results import Ceilings
from truewarp.models.synthetic import QWEN3_0_6B, random_decoder

_SMALL = dataclasses.replace(QWEN3_0_6B, layers=2, vocab_size=1024, context_length=256)
_needs_flashinfer = pytest.mark.skipif(not importlib.util.find_spec("flashinfer"), reason="needs FlashInfer")


def test_an_embedding_counts_as_read_only_when_it_is_the_head():
    tied = dataclasses.replace(_SMALL, layers=1, hidden_size=64, intermediate_size=64)
    models = [
        random_decoder(dataclasses.replace(tied, tied_embeddings=tie), device="cpu") for tie in (True, False)
    ]
    everything = sum(weight.nbytes for weight in models[0].parameters())
    assert [rollouts.weight_bytes(model) for model in models] == [everything, everything]


@pytest.fixture
def measure(monkeypatch):
    monkeypatch.setitem(workloads.GPU_MODELS, "small", _SMALL)
    monkeypatch.setattr(rollouts, "_PREFILL_CHUNK", 128)
    return lambda batch, **options: rollouts.measure(
        workloads.Load("small", batch, 40, 50, **options), torch.device("cuda", 0), Ceilings(3e12, 8e14)
    )


@pytest.mark.gpu
@_needs_flashinfer
@pytest.mark.parametrize("batch", [1, 5, 32])
def test_the_peer_decoder_agrees_with_ours(measure, batch):
    row = measure(batch)
    assert row.absent_peers == {}
    assert row.facts["mismatches"] == 0
    assert 0 < row.facts["host_seconds"] <= row.facts["step_seconds"] < row.seconds


@pytest.mark.gpu
@_needs_flashinfer
def test_a_peer_that_skips_work_is_not_timed(measure, monkeypatch):
    upload = decoder._Inputs.upload
    monkeypatch.setattr(decoder._Inputs, "upload", lambda inputs, length: upload(inputs, min(length, 41)))
    row = measure(5)
    assert row.peers == {}
    assert "differ from ours" in row.absent_peers[workloads.ROLLOUT_PEER]


@pytest.mark.gpu
def test_a_patched_model_is_timed_alone(measure):
    row = measure(5, patched=True)
    assert (row.shape, row.peers, row.absent_peers) == ("small patched, batch 5", {}, {})
    assert row.facts["mismatches"] == 0


@pytest.mark.gpu
def test_a_quantised_model_is_timed_alone(measure):
    row = measure(5, quantize="int4")
    assert (row.shape, row.peers, row.absent_peers) == ("small int4, batch 5", {}, {})
    assert row.facts["mismatches"] == 0
