import dataclasses
import time

import pytest
import torch

from truewarp.bench import losses, operators, session, startup, timing, workloads
from truewarp.bench.peers import from_torch, peers_of
from truewarp.bench.results import Ceilings
from truewarp.errors import TruewarpError
from truewarp.ops.verification.trials import suites

_CEILINGS = Ceilings(copy_bytes_per_second=1e9, matmul_flops=1e12)
_CPU = torch.device("cpu")
_NORM = workloads.Workload("rms_norm", "tiny", {"rows": 4, "width": 64, "eps": 1e-6})


@pytest.fixture(autouse=True)
def _few_copies(monkeypatch):
    monkeypatch.setattr(timing, "_MAX_COPIES", {"cpu": 2, "cuda": 2})


def _one_of_each_kind():
    """The smallest CPU workload for each path through a peer's code."""
    kinds = {}
    for each in workloads.workloads("cpu"):
        kinds.setdefault((each.operator, "decode" in each.shape, *each.parameters), each)
    return [pytest.param(each, id=f"{each.operator} {each.shape}") for each in kinds.values()]


def _row_names(device_type):
    found = [(job.group, job.shape) for job in session.choose_jobs(torch.device(device_type, 0), (), None)]
    assert len(set(found)) == len(found)
    return {group for group, _ in found}


def test_every_operator_has_rows_with_distinct_names():
    functions = {suite.function.__name__ for suite in suites().values()}
    # The `moe` rows are made of grouped products.
    assert functions - _row_names("cuda") == {"grouped_linear"}
    # A CPU has rows for a dense decoder's operators.
    assert {each.operator for each in workloads.workloads("cuda")} <= _row_names("cpu")


@pytest.mark.parametrize("workload", _one_of_each_kind())
def test_torch_agrees_and_is_timed(workload, device, monkeypatch):
    # These two take minutes to compile.
    slow = ("FlashInfer", "torch.compile")
    monkeypatch.setattr(operators, "peers_of", lambda call: [p for p in peers_of(call) if p[0] not in slow])
    row = operators.measure(workload, torch.device(device), _CEILINGS)
    assert set(row.absent_peers) <= {"cuDNN"}
    assert row.ratio > 0
    assert row.ceiling_share > 0


def _with_peers(monkeypatch, **peers):
    monkeypatch.setattr(operators, "peers_of", lambda _: peers.items())
    return operators.measure(_NORM, _CPU, _CEILINGS)


def _one_element_off(call):
    (out,) = call()
    out[2, 3] += 1
    return lambda: out


def _broken(call):
    raise RuntimeError("ninja failed in /home/someone/.cache/peer/build.ninja")


def test_a_peer_that_fails_or_differs_is_reported(monkeypatch):
    row = _with_peers(monkeypatch, wrong=_one_element_off, broken=_broken, right=lambda call: call)
    assert list(row.peers) == ["right"]
    assert row.absent_peers == {
        "wrong": "its result differs from ours",
        "broken": "RuntimeError: ninja failed in build.ninja",
    }


def test_a_peer_with_two_ways_is_credited_with_the_faster(monkeypatch):
    monkeypatch.setattr(operators, "peers_of", lambda _: [("twice", lambda call: call)] * 3)
    monkeypatch.setattr(timing, "race", lambda *_: [2.0, 5.0, 3.0, 4.0])
    row = operators.measure(_NORM, _CPU, _CEILINGS)
    assert (row.seconds, row.peers) == (2.0, {"twice": 3.0})


def test_a_difference_in_the_last_part_of_a_large_result_is_seen(monkeypatch):
    monkeypatch.setattr(operators, "_COMPARED_AT_ONCE", 64)
    with pytest.raises(TruewarpError, match="differs from ours"):
        _with_peers(monkeypatch, wrong=_one_element_off)


def test_a_row_that_no_peer_confirms_is_an_error(monkeypatch):
    with pytest.raises(TruewarpError, match="no peer confirms"):
        _with_peers(monkeypatch, wrong=_one_element_off)


def test_a_peer_that_leaves_the_cache_unwritten_is_caught(monkeypatch):
    workload = workloads.Workload("write_kv", "tiny", {"rows": 4, "heads": 2, "dim": 8})
    idle = ("idle", lambda call: lambda: (call["k_cache"], call["v_cache"]))
    monkeypatch.setattr(operators, "peers_of", lambda _: [idle])
    with pytest.raises(TruewarpError, match="differs from ours"):
        operators.measure(workload, _CPU, _CEILINGS)


def test_a_sampler_that_ignores_its_filters_is_caught(monkeypatch):
    workload = dataclasses.replace(
        _NORM, operator="sample", parameters={"rows": 4, "vocabulary": 99, "top_k": 5}
    )
    monkeypatch.setattr(
        operators, "peers_of", lambda _: [("worst", lambda call: lambda: call["logits"].argmin(1))]
    )
    with pytest.raises(TruewarpError, match="differs from ours"):
        operators.measure(workload, _CPU, _CEILINGS)


def test_a_loss_with_wrong_gradients_is_not_timed(monkeypatch):
    def detached(hidden, weight, tokens):
        return losses._torch(hidden, weight.detach() + 0 * weight, tokens)

    monkeypatch.setattr(losses, "_PEERS", {"cpu": {"detached": detached, "torch": losses._torch}})
    monkeypatch.setattr(losses, "_TORCH_ROWS", 16)
    workload = workloads.Workload("linear_logprobs", "tiny", {"rows": 40, "vocabulary": 300, "k": 32})
    row = losses.measure(workload, _CPU, _CEILINGS)
    assert list(row.peers) == ["torch"]
    assert row.absent_peers == {"detached": "its result differs from ours"}


def test_the_work_of_a_shape():
    product = workloads.Workload("linear", "", {"rows": 3, "n": 5, "k": 7})
    call = product.call(_CPU)
    assert workloads.bytes_moved(call, call()) == 2 * (3 * 7 + 5 * 7 + 3 * 5)
    assert workloads.matrix_flops(product) == 2 * 3 * 5 * 7
    fused = workloads.Workload("rope_write_kv", "", {"rows": 3, "heads": (4, 2), "dim": 8}).call(_CPU)
    assert workloads.bytes_moved(fused, fused()) == 2 * 2 * 3 * (4 + 2 + 2) * 8
    attention = workloads.Workload("attention", "", {"requests": [(3, 3), (1, 9)], "heads": (4, 2), "dim": 8})
    assert workloads.matrix_flops(attention) == 4 * (1 + 2 + 3 + 9) * 4 * 8


def test_the_decode_rows_span_their_bar():
    decodes = [each for each in workloads.workloads("cuda") if "decode" in each.shape]
    batches = [[keys for _, keys in each.parameters["requests"]] for each in decodes]
    assert {(1, 512), (1, 32768), (64, 32768), (256, 512)} <= {(len(each), min(each)) for each in batches}
    ragged = [each for each in batches if len(set(each)) > 1]
    assert {(min(each), max(each)) for each in ragged} == {(512, 32768)}
    assert all(each != sorted(each) for each in ragged)


@pytest.mark.gpu
def test_a_ragged_decode_has_a_peer_in_torch(monkeypatch):
    monkeypatch.setattr(operators, "peers_of", lambda call: from_torch.peers(call).items())
    (ragged,) = (each for each in workloads.workloads("cuda") if each.shape == "Qwen3-8B decode 16 ragged")
    assert list(operators.measure(ragged, torch.device("cuda", 0), _CEILINGS).peers) == ["torch flash"]


@pytest.mark.gpu
def test_host_time_leaves_out_the_kernels():
    device = torch.device("cuda", 0)
    square = torch.zeros(4096, 4096, dtype=torch.bfloat16, device=device)
    out = torch.mm(square, square)
    (on_host,) = timing.race_on_host(device, [lambda: torch.mm(square, square, out=out)])
    assert 0 < on_host < timing.wall_seconds(device, lambda: torch.mm(square, square, out=out)) / 2


def test_contenders_take_turns_and_an_outlier_does_not_count(monkeypatch):
    order, clock = [], [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def contender(name, seconds):
        def run():
            order.append(name)
            clock[0] += seconds * (100 if len(order) == 5 else 1)

        return timing.Loop(run, calls=2, owners=())

    assert timing.race(_CPU, [contender("a", 2.0), contender("b", 6.0)]) == [1.0, 3.0]
    assert order == ["a", "b"] * 8


def test_a_cold_start_compiles_and_a_warm_one_does_not(tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        '[tool.truewarp.modules."one._ops"]\nbinding = "ffi"\nsources = ["one.cc"]\n'
    )
    (tmp_path / "one.cc").write_text(f"// {tmp_path}\nint one() {{ return 1; }}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRUEWARP_CACHE_DIR", str(tmp_path / "cache"))
        for compiles in (1, 0):
            with startup._counting_compiles("cpu") as totals:
                startup.loader.load("one._ops", project=tmp_path)
            assert totals["compiles"] == compiles
            assert (totals["compile_seconds"] > 0) == bool(compiles)
