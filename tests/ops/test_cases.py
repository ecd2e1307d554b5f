import pytest

from truewarp import ops
from truewarp.ops import gpu
from truewarp.ops.gemm import tiles
from truewarp.ops.gpu import Gpu
from truewarp.ops.verification.invariance import ROW_COUNTS, in_any_batch
from truewarp.ops.verification.trials import suites, trials


def test_accuracy_and_invariance(trial):
    failures = trial.run().failures
    assert not failures, "\n".join(failures)


def _uses_triton_tiles(trial):
    cases = {("linear", "narrow"), ("attention", "a long prompt"), ("attention", "an ungrouped prompt")}
    return trial.device.type == "cuda" and (trial.suite.name, trial.case.name) in cases


@pytest.mark.trials(where=_uses_triton_tiles)
def test_the_tiles_for_other_architectures(trial, monkeypatch):
    monkeypatch.setattr(gpu, "describe", lambda device: Gpu(multiprocessors=108, is_hopper=False))
    failures = trial.run().failures
    assert not failures, "\n".join(failures)


def test_every_operator_has_cases_of_each_kind():
    covered = {suite.function.__name__ for suite in suites().values()}
    assert covered == set(ops.__all__) - {"Quantized", "rope_table"}
    for suite in suites().values():
        assert len({case.name for case in suite.cases}) == len(suite.cases)
        assert suite.cases[0].typical
        assert any(case.invariances and not case.small for case in suite.cases)


def test_one_case_compares_all_of_hoppers_gemm_tiles():
    def reached(trial):
        rows, n = trial.case.parameters["rows"], trial.case.parameters["n"]
        return {tiles.choose(count, n, trial.dtype, Gpu(132, True)) for count in ROW_COUNTS if count < rows}

    compared = [t for t in trials("cuda") if t.suite.name == "linear" and in_any_batch in t.case.invariances]
    assert set(tiles.HOPPER) in map(reached, compared)
