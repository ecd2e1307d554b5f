import pytest
import torch

from truewarp.bench import scaled
from truewarp.bench.results import Ceilings
from truewarp.errors import TruewarpError

pytestmark = pytest.mark.gpu

CEILINGS = Ceilings(3e12, 8e14)
SCALINGS = list(dict.fromkeys(work.scaling for work in scaled.works()))


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling.name)
def test_every_peer_agrees_on_one_row(scaling):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("torch has all these products only on Hopper")
    row = scaled.measure(scaled.Work(scaling, "output", 1), torch.device("cuda", 0), CEILINGS)
    assert (tuple(row.peers), row.absent_peers) == (scaling.peers, {})


def test_a_peer_that_ignores_the_scales_is_not_timed(monkeypatch):
    right = scaled.PEERS[scaled.INT_MM]
    monkeypatch.setitem(
        scaled.PEERS, scaled.INT_MM, lambda *operands: (right(*operands)[0], lambda sums: sums[:1])
    )
    with pytest.raises(TruewarpError, match="no peer confirms"):
        scaled.measure(scaled.Work(scaled.JUDGED[-1], "output", 1), torch.device("cuda", 0), CEILINGS)
