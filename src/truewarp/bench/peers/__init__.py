"""Other libraries' versions of each operator.

A peer takes one of our calls, arranges its tensors as that library likes them, and returns the function to
be timed. Only that function is timed, so no peer pays for a conversion or a plan.
"""

from truewarp.bench.peers import from_flashinfer, from_torch
from truewarp.bench.peers.from_torch import Peer
from truewarp.ops.verification.suite import Call


def peers_of(call: Call) -> list[tuple[str, Peer]]:
    """Return the peers by name. A name repeats where a library has several ways and none is always best."""
    found = list(from_torch.peers(call).items())
    if call.draw.device.type == "cuda":
        found += [("FlashInfer", way) for way in from_flashinfer.ways(call)]
    return found
