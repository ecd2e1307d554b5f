"""Graphs, streams and devices."""

import pytest
import torch

from truewarp.ops.verification.invariance import difference

pytestmark = pytest.mark.trials(where=lambda trial: trial.device.type == "cuda")


def _overwrite(call, source):
    for target, value in zip(call.tensors(), source.tensors(), strict=True):
        target.copy_(value)


def _capture(call):
    call()  # Compiles.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = call.invoke()
    return graph, outputs


def test_a_graph_replays_on_changed_inputs(typical):
    call = typical.call()
    graph, outputs = _capture(call)
    for seed in (1, 2):
        changed = typical.call(seed)
        _overwrite(call, changed)
        graph.replay()
        assert difference(outputs, changed()) is None


@pytest.mark.trials(where=lambda trial: trial.suite.name == "paged_attention")
def test_a_graph_replays_on_lengths_past_its_hint(typical):
    full = typical.call()
    call = full.replace(kv_lengths=full["kv_lengths"].clamp(max=64), max_seqlen_k=64)
    graph, outputs = _capture(call)
    call["kv_lengths"].copy_(full["kv_lengths"])
    graph.replay()
    assert difference(outputs, full()) is None


def test_work_goes_to_the_current_stream(typical):
    call, changed = typical.call(), typical.call(1)
    expected, side = changed(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        side.wait_stream(torch.cuda.default_stream())
        call()  # Fills this stream's memory pool, whose growth would synchronise the device.
        # A kernel on any other stream would overtake the copy, and read the old inputs.
        torch.cuda._sleep(100_000_000)
        _overwrite(call, changed)
        outputs = call.invoke()
    torch.cuda.synchronize()
    assert difference(outputs, expected) is None


def test_the_host_never_waits(typical):
    call = typical.call()
    expected = call()
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = call.invoke()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert difference(outputs, expected) is None


def test_tensors_on_a_device_that_is_not_current(typical):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    call = typical.call()
    outputs = call.map(lambda tensor: tensor.to("cuda:1"))()
    assert torch.cuda.current_device() == 0
    assert all(output.device.index == 1 for output in outputs)
    assert difference([output.to("cuda:0") for output in outputs], call()) is None
