"""The Hopper GEMM chooses its plan on the host, so the choice is tested without a GPU."""

import itertools
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import tvm_ffi

from truewarp import ops
from truewarp.ops.verification.invariance import ROW_COUNTS, in_any_batch
from truewarp.ops.verification.trials import suites

HALVES = {"linear": 1, "gated_linear": 2}


class Plan(NamedTuple):
    kernel: str
    height: int
    cluster_down: int
    cluster_across: int
    waves: int
    areas_down: int
    shared_bytes: int


class Planner:
    def __init__(self, program):
        self.program = program
        self.kernels = set(self._ask("")[0].split())

    def _ask(self, text):
        return subprocess.check_output([self.program], input=text, text=True).splitlines()

    def plans(self, sizes, halves):
        lines = self._ask("".join(f"{rows} {n // halves} {k} {halves}\n" for rows, n, k in sizes))[1:]
        assert len(lines) == len(sizes)
        return [Plan(kernel, *map(int, numbers)) for kernel, *numbers in map(str.split, lines)]


@pytest.fixture(scope="module")
def planner(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    sources, program = Path(ops.__file__).parent, tmp_path_factory.mktemp("planner") / "gemm_plans"
    folders = (sources, sources / "include", Path(tvm_ffi.__file__).parent / "include")
    command = ["g++", "-std=c++17", *(f"-I{folder}" for folder in folders), "-o", program]
    subprocess.run([*command, Path(__file__).with_name("gemm_plans.cc")], check=True)
    return Planner(program)


def _hopper_sizes(operator, wanted):
    cases = [case for case in suites()[operator].cases if case.gpu_dtypes and wanted(case)]
    return [(p["rows"], p["n"], p["k"]) for p in (case.parameters for case in cases) if p["k"] % 64 == 0]


def _clusters(plans):
    return {(plan.cluster_down, plan.cluster_across) for plan in plans}


@pytest.mark.parametrize("operator", HALVES)
def test_the_cases_compare_every_kernel_and_cluster(planner, operator):
    sizes = _hopper_sizes(operator, lambda case: in_any_batch in case.invariances)
    sizes += [(count, n, k) for rows, n, k in sizes for count in ROW_COUNTS if count < rows]
    plans = planner.plans(sizes, HALVES[operator])
    assert {plan.kernel for plan in plans} == planner.kernels
    assert _clusters(plans) == _clusters(plan for plan in plans if plan.waves > 1) == {(1, 1), (2, 1), (1, 2)}


@pytest.mark.parametrize("operator", HALVES)
def test_the_small_cases_take_every_route(planner, operator):
    plans = planner.plans(_hopper_sizes(operator, lambda case: case.small), HALVES[operator])
    assert _clusters(plans) == {(1, 1), (2, 1), (1, 2)}
    assert {plan.waves > 1 for plan in plans} == {False, True}


@pytest.mark.parametrize("halves", HALVES.values())
def test_every_plan_covers_its_rows_and_fits_in_shared_memory(planner, halves):
    rows = (*range(1, 300, 7), *ROW_COUNTS, 100_000)
    sizes = list(itertools.product(rows, (4, 1000, 6144, 151_936), (64, 192, 4096)))
    for (count, *_), plan in zip(sizes, planner.plans(sizes, halves), strict=True):
        assert plan.areas_down * plan.cluster_down * plan.height >= count
        assert plan.height <= 128
        assert plan.height % 8 == 0
        assert count <= plan.height or plan.height % 16 == 0
        assert plan.shared_bytes <= 227 * 1024
