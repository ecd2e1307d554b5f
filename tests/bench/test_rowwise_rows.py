import pytest
import torch

from truewarp.bench import rowwise
from truewarp.ops.verification.suite import Draw
from truewarp.ops.verification.trials import suites


@pytest.mark.parametrize(
    ("operator", "sizes"),
    [
        ("merge_attention", {"rows": 5, "heads": 4, "dim": 64}),
        ("merge_attention", {"rows": 5, "heads": 4, "dim": 64, "stack": 3}),
        *(
            ("causal_conv1d", {"lengths": each, "channels": 256, "bias": False})
            for each in ([9], [1, 1], [5, 1, 7])
        ),
        ("gated_rms_norm", {"rows": 5, "heads": 4, "dim": 64}),
        ("modulate", {"samples": 2, "rows": 5, "width": 256}),
    ],
)
def test_each_peer_agrees_and_a_wrong_one_would_not(operator, sizes):
    call = suites()[operator].call(Draw("cpu", torch.bfloat16), **sizes)
    ours, theirs = call(), rowwise._PEERS[operator](call)()
    assert rowwise._agree(ours, theirs)
    assert not rowwise._agree(ours, [1.05 * each for each in theirs])
