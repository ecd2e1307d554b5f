import pytest
import torch

from truewarp.bench import routing, timing
from truewarp.bench.results import Ceilings
from truewarp.errors import TruewarpError

CEILINGS = Ceilings(3e12, 8e14)
ROWS = [each for each in routing.workloads() if each.shape == "DeepSeek-V3, 1 token"]


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(routing, "_MOST_COPIES", 2)
    monkeypatch.setitem(timing._TURN_SECONDS, "cpu", 1e-4)


@pytest.mark.parametrize("workload", ROWS, ids=lambda each: each.operator)
def test_a_row_is_timed_only_if_its_peer_agrees(workload, device, monkeypatch):
    device = torch.empty(0, device=device).device
    row = routing.measure(workload, device, CEILINGS)
    assert min(row.seconds, row.peers[routing.PEER], row.ceiling_share) > 0

    right = routing._PEERS[workload.operator]
    monkeypatch.setitem(
        routing._PEERS, workload.operator, lambda call: lambda: [-each for each in right(call)()]
    )
    with pytest.raises(TruewarpError, match="no peer confirms"):
        routing.measure(workload, device, CEILINGS)
