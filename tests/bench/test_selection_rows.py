import dataclasses

import pytest
import torch

from truewarp import ops
from truewarp.bench import selection, timing
from truewarp.bench.results import Ceilings
from truewarp.errors import TruewarpError

_TOP_K, _DECODE = selection.JUDGED_TOP_K[0], selection.JUDGED_DECODES[-1]
_SMALL = [
    dataclasses.replace(_TOP_K, parameters=_TOP_K.parameters | {"rows": 2, "width": 4096}),
    dataclasses.replace(_DECODE, parameters=_DECODE.parameters | {"batch": 1, "keys": 4096}),
]


@pytest.mark.parametrize("workload", _SMALL, ids=lambda each: each.operator)
def test_a_row_is_timed_only_if_torch_agrees(workload, device, monkeypatch):
    monkeypatch.setattr(selection, "_MOST_COPIES", 2)
    monkeypatch.setitem(timing._TURN_SECONDS, "cpu", 1e-4)
    device, ceilings = torch.empty(0, device=device).device, Ceilings(3e12, 8e14)
    row = selection.measure(workload, device, ceilings)
    assert row.peers
    assert min(row.seconds, *row.peers.values(), row.ceiling_share) > 0

    right = getattr(ops, workload.operator)
    monkeypatch.setattr(ops, workload.operator, lambda *args, **options: right(*args, **options).flip(0, 1))
    with pytest.raises(TruewarpError, match="no peer confirms"):
        selection.measure(workload, device, ceilings)
