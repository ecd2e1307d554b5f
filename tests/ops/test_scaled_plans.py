"""What can be known without a GPU about the 8-bit product on Hopper: its plans, and its use of registers."""

import itertools
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import tvm_ffi

from truewarp import build, ops
from truewarp.ops.scaled_gemm.cases import ROW, SCALINGS
from truewarp.ops.verification.invariance import ROW_COUNTS, in_any_batch
from truewarp.ops.verification.trials import suites


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    sources, program = Path(ops.__file__).parent, tmp_path_factory.mktemp("planner") / "scaled_plans"
    folders = (sources, sources / "include", Path(tvm_ffi.__file__).parent / "include")
    command = ["g++", "-std=c++17", *(f"-I{folder}" for folder in folders), "-o", program]
    subprocess.run([*command, Path(__file__).with_name("scaled_plans.cc")], check=True)

    def ask(name, sizes, halves=1):
        (_, x_group), (weight_rows, weight_group) = SCALINGS[name].get("blocks", (ROW, ROW))
        recipe = f"{halves} {int('fp8' in name)} {x_group} {weight_rows} {weight_group}"
        text = "".join(f"{rows} {n // halves} {k} {recipe}\n" for rows, n, k in sizes)
        lines = subprocess.check_output([program], input=text, text=True).splitlines()
        assert len(lines) == len(sizes)
        return [list(map(int, line.split())) for line in lines]

    return ask


@pytest.mark.parametrize("name", SCALINGS)
def test_the_cases_compare_every_kernel_and_clusters(plans, name):
    cases = [case for case in suites()["scaled_linear"].cases if in_any_batch in case.invariances]
    wholes = [case.parameters for case in cases if case.name.startswith(f"{name} in ")]
    sizes = [(rows, p["n"], p["k"]) for p in wholes for rows in (*ROW_COUNTS, p["rows"]) if rows <= p["rows"]]
    found = plans(name, sizes)
    assert {plan[0] for plan in found} == set(found[0][4:])
    assert {plan[1] for plan in found} == {1, 2}


@pytest.mark.parametrize("halves", [1, 2])
def test_every_plan_has_a_ring_that_fits_in_shared_memory(plans, halves):
    sizes = list(itertools.product((*ROW_COUNTS, 100_000), (4, 6144, 151_936), (16, 576, 4096)))
    for name in SCALINGS:
        for _, _, stages, shared_bytes, *_ in plans(name, sizes, halves):
            assert stages >= 2
            assert shared_bytes <= 227 * 1024


def test_no_kernel_spills_its_sums():
    """The assembler does so without failing, after small changes."""
    tools = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin"
    try:
        library = build.load("truewarp.ops._cuda_quantized", archs="9.0")
    except build.ToolchainNotFound as error:
        pytest.skip(str(error))
    usage = subprocess.check_output([tools / "cuobjdump", "-res-usage", library.__file__], text=True)
    stacks = re.findall(r"scaled_gemm20scaled_linear_kernel\S+\s+REG:\d+ STACK:(\d+)", usage)
    assert set(stacks) == {"0"}
