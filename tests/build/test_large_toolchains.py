"""Real builds with the toolchains that `make test-toolchains` installs. Nothing here runs on a device."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from truewarp.build import BuildError, load

from .installs import CHECKOUT, PROJECT, Environment
from .large import installed
from .projects import build, counts, edit, exporting, write_files, write_project

pytestmark = pytest.mark.toolchains

MANIFEST = """
sources = ["csrc/scale.cu", "csrc/api.cc", "csrc/answer.c"]
include-dirs = ["include"]
backends = ["cuda", "rocm"]
flags.cuda = ["-Xfatbin", "-compress-all", "--use_fast_math", "-Xptxas", "-O3", "--expt-relaxed-constexpr"]
"""
FILES = {
    "include/cuda/status.h": "#include <cuda_runtime.h>\nconstexpr cudaError_t kFine = cudaSuccess;\n",
    "csrc/twice.cuh": "#include <cuda_fp16.h>\n__device__ float twice(__half x) { return 2 * float(x); }\n",
    "csrc/scale.cu": """\
#include "cuda/status.h"
#include "twice.cuh"
__global__ void scale(const __half* x, float* out) { out[threadIdx.x] = twice(x[threadIdx.x]); }
bool launch(const __half* x, float* out, cudaStream_t stream) {
  scale<<<1, 32, 0, stream>>>(x, out);
  return cudaGetLastError() == kFine;
}
""",
    # `new` is a name only in C.
    "csrc/answer.c": "int answer(void) { int new = 42; return new; }\n",
    "csrc/api.cc": exporting(
        "answer",
        "answer() + (cudaGetErrorName(kFine)[0] == 0)",
        '#include <cuda/status.h>\nextern "C" int answer();',
    ),
}
ANSWER = "from demo import _ops; print(_ops.answer())"


@pytest.fixture
def package(tmp_path):
    return write_project(tmp_path / "my project", MANIFEST, FILES)


@pytest.fixture
def environment(tmp_path):
    made = Environment(tmp_path / "venv", PROJECT["dependencies"])
    (made.site / "truewarp.pth").write_text(str(CHECKOUT / "src"))
    return made


@pytest.fixture
def rocm(monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(installed("rocm")))
    return installed("rocm")


def cubins(library):
    listing = subprocess.check_output([installed("cuda-12.9") / "bin/cuobjdump", "-lelf", library], text=True)
    return set(re.findall(r"sm_\w+", listing))


def code_objects(library):
    return {
        name.decode() for name in re.findall(rb"hipv4-amdgcn-amd-amdhsa--([\w:+-]+)", library.read_bytes())
    }


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_cuda_13_from_wheels_alone(package, environment, tmp_path, monkeypatch):
    for entry in installed("cuda-wheels").glob("nvidia*"):
        (environment.site / entry.name).symlink_to(entry)
    (tmp_path / "bin").mkdir()
    for name in ("g++", "as", "ld", "sh"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for name in ("CUDA_HOME", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    # The wheels hold only libcudart.so.13, and no stub for the driver.
    second = '[tool.truewarp.modules."demo._driver"]\nsources = ["csrc/driver.cc"]\nbackends = ["cuda"]\n'
    driver = exporting(
        "count", "cuInit(0) + cudaGetLastError()", "#include <cuda.h>\n#include <cuda_runtime.h>"
    )
    write_files(package, {"csrc/driver.cc": driver})
    edit(package, MANIFEST, f'{MANIFEST}{second}libraries = ["cuda", "cudart"]\n')

    environment.install(package, "-C", "archs=9.0")
    assert environment.evaluate(ANSWER) == "42"
    assert cubins(environment.site / "demo/lib_ops.so") >= {"sm_90"}
    dynamic = environment.run("/usr/bin/readelf", "-d", environment.site / "demo/lib_driver.so")
    assert "[libcuda.so.1]" in dynamic and "[libcudart.so.13]" in dynamic and "PATH" not in dynamic

    plan = environment.run(environment.python, "-m", "truewarp", "build", package, "--archs=9.0", "--json")
    for unit in json.loads(plan)["modules"][0]["units"]:
        toolkit = [Path(each).resolve() for each in unit["command"] if each.startswith("/") and "cu" in each]
        assert any(path.is_relative_to(installed("cuda-wheels")) for path in toolkit)
        assert not any(path.is_relative_to("/usr/local") for path in toolkit)


def test_volta_under_cuda_12_is_found_behind_a_newer_toolkit(package, environment):
    folders = [installed("cuda-wheels") / "nvidia/cu13/bin", *os.get_exec_path()]
    variables = {"PATH": os.pathsep.join(map(str, folders)), "CONDA_PREFIX": str(installed("cuda-12.9"))}
    environment.install(package, "-C", "archs=7.0", env={**variables, "CUDA_HOME": ""})
    assert environment.evaluate(ANSWER) == "42"
    assert cubins(environment.site / "demo/lib_ops.so") == {"sm_70"}


def test_cuda_sources_build_for_gfx942_untouched(package, environment, rocm):
    # Of torch, the build needs only hipify.
    torch = next(Path(folder, "torch") for folder in sys.path if Path(folder, "torch/utils/hipify").is_dir())
    write_files(environment.folder / "hipify", {"torch/__init__.py": "", "torch/utils/__init__.py": ""})
    (environment.folder / "hipify/torch/utils/hipify").symlink_to(torch / "utils/hipify")
    (environment.site / "hipify.pth").write_text(str(environment.folder / "hipify"))
    before = contents(package)
    environment.install(package, "-C", "backend=rocm", env={"PYTORCH_ROCM_ARCH": "gfx942"})
    (environment.site / "hipify.pth").unlink()
    assert contents(package) == before
    assert code_objects(environment.site / "demo/lib_ops.so") == {"gfx942"}
    assert environment.evaluate(ANSWER, env={"LD_LIBRARY_PATH": str(rocm / "lib")}) == "42"


def test_hip_builds_repeat_exactly_and_follow_the_original_headers(package, rocm, tmp_path, monkeypatch):
    archs = "--archs=gfx90a;gfx90a:xnack-;gfx942:xnack+;gfx942:sramecc-"
    write_files(package, {"csrc/own.hip": "#include <hip/hip_runtime.h>\n__global__ void own() {}\n"})
    edit(package, '"csrc/api.cc"', '"csrc/api.cc", "csrc/own.hip"')
    library = Path(build(package, archs)["demo._ops"]["library"])
    features = {"sramecc+:xnack+", "sramecc-:xnack+", "sramecc-:xnack-"}
    assert code_objects(library) == {"gfx90a", *(f"gfx942:{each}" for each in features)}

    library = Path(build(package, "--archs=gfx942")["demo._ops"]["library"])
    assert counts(shutil.copytree(package, tmp_path / "copy"), "--archs=gfx942") == (0, 4)
    write_files(tmp_path / "copy", {"csrc/twice.cuh": FILES["csrc/twice.cuh"] + "// edited\n"})
    assert counts(tmp_path / "copy", "--archs=gfx942") == (1, 3)
    monkeypatch.setenv("TRUEWARP_CACHE_DIR", str(tmp_path / "another cache"))
    again = Path(build(tmp_path / "copy", "--archs=gfx942")["demo._ops"]["library"])
    assert again.read_bytes() == library.read_bytes()


def test_a_hip_error_names_the_original_file_and_line(package, rocm):
    write_files(
        package, {"csrc/twice.cuh": FILES["csrc/twice.cuh"] + "// é\n__global__ void k() { absent(); }\n"}
    )
    with pytest.raises(
        BuildError, match=r"csrc/twice\.cuh:4:\d+: error: use of undeclared identifier 'absent'"
    ):
        load("demo._ops", project=package, archs="gfx942")


def test_the_int8_product_for_volta_is_made_of_dp4a(tmp_path, monkeypatch):
    toolkit = installed("cuda-12.9")
    monkeypatch.setenv("CUDA_HOME", str(toolkit))
    shutil.copytree(CHECKOUT / "src/truewarp/ops", tmp_path / "ops")
    manifest = """
sources = ["ops/scaled_gemm/dp4a.cu"]
include-dirs = ["ops/include"]
flags.cuda = ["--fmad=false"]
"""
    library = build(write_project(tmp_path, manifest, {}), "--archs=7.0;7.5")["demo._ops"]["library"]
    assert cubins(library) == {"sm_70", "sm_75"}
    code = subprocess.check_output([toolkit / "bin/cuobjdump", "-sass", library], text=True)
    kernels = code.split("Function : ")[1:]
    assert kernels and all("IDP.4A.S8.S8" in kernel for kernel in kernels)


@pytest.mark.parametrize("arch", ["7.0", "gfx942"])
def test_truewarps_own_kernels_compile(arch, rocm, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(installed("cuda-12.9")))
    shutil.copytree(CHECKOUT / "src/truewarp/ops", tmp_path / "own/src/truewarp/ops")
    shutil.copy(CHECKOUT / "pyproject.toml", tmp_path / "own")
    backend, built_for, name = ("rocm", code_objects, arch) if "gfx" in arch else ("cuda", cubins, "sm_70")
    modules = build(tmp_path / "own", f"--backend={backend}", f"--archs={arch}")
    on_gpu = [module for title, module in modules.items() if "_cuda" in title]
    assert sum(each["compiled"] for each in on_gpu) == len(list(CHECKOUT.glob("src/truewarp/ops/*/*.cu")))
    assert all(built_for(Path(each["library"])) == {name} for each in on_gpu)
    module = modules["truewarp.ops._cuda"]
    if backend == "rocm":
        # conda-forge's HIP runtime needs its own libstdc++, which must be the first one loaded.
        monkeypatch.setenv("LD_LIBRARY_PATH", str(rocm / "lib"))
    code = "import sys, tvm_ffi; print(tvm_ffi.load_module(sys.argv[1]).implements_function('sample'))"
    assert subprocess.check_output([sys.executable, "-c", code, module["library"]], text=True) == "True\n"
