import dataclasses

import pytest
import torch

from truewarp.bench import quantizing, timing
from truewarp.bench.results import Ceilings
from truewarp.errors import TruewarpError

CEILINGS = Ceilings(3e12, 8e14)
ROWS = [
    dataclasses.replace(each, parameters=each.parameters | {"rows": 4, "width": 256})
    for each in quantizing.workloads()
    if "4096, nvfp4" in each.shape or "12288, fp8 with a static scale" in each.shape
]


def test_the_compiled_peer_has_its_rows():
    assert set(quantizing._COMPILED_ROWS) <= {each.name for each in quantizing.workloads()}


@pytest.mark.parametrize("workload", ROWS, ids=lambda each: each.name)
def test_a_row_is_timed_only_if_its_peer_agrees(workload, device, monkeypatch):
    monkeypatch.setattr(quantizing, "_MOST_COPIES", 2)
    monkeypatch.setitem(timing._TURN_SECONDS, "cpu", 1e-4)
    device = torch.empty(0, device=device).device
    row = quantizing.measure(workload, device, CEILINGS)
    assert min(row.seconds, row.peers[quantizing.EAGER], row.ceiling_share) > 0

    right, reversed_rows = quantizing._reference, torch.arange(3, -1, -1, device=device)
    monkeypatch.setattr(
        quantizing, "_reference", lambda call, prepare: right(call.only(reversed_rows), prepare)
    )
    with pytest.raises(TruewarpError, match="no peer confirms"):
        quantizing.measure(workload, device, CEILINGS)
