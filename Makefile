# With PYTHON=..., an interpreter that already has the dependencies is used and nothing is installed.
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
export MODEL

ifdef PYTHON
SETUP :=
export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
else
PYTHON := .venv/bin/python
SETUP := .venv/ready
endif

# The torch that a new .venv gets. An installation by pip takes any version that pyproject.toml allows.
TORCH ?= torch==2.13.0
# Processes for `make test`, if pytest-xdist is installed. On a GPU each can take several gigabytes.
WORKERS ?= 2
PARALLEL = $(shell "$(PYTHON)" -c 'import xdist' 2>/dev/null && echo --numprocesses=$(WORKERS) --dist=worksteal)
# Where `make test-toolchains` keeps its compilers and frameworks. It needs micromamba and the network.
TOOLCHAINS ?= build/toolchains

.PHONY: demo test test-toolchains sanitize lint setup
demo: $(SETUP)
	"$(PYTHON)" examples/demo.py --model "$$MODEL"

test: $(SETUP)
	OMP_NUM_THREADS=1 "$(PYTHON)" -m pytest $(PARALLEL) $(PYTEST_ARGS)

test-toolchains: $(SETUP)
	sh tests/build/install-toolchains.sh "$(PYTHON)" "$(TOOLCHAINS)"
	TRUEWARP_TEST_TOOLCHAINS="$(TOOLCHAINS)" "$(PYTHON)" -m pytest -m toolchains $(PYTEST_ARGS)

# Needs a GPU and the CUDA toolkit's compute-sanitizer. Without torch's caching, a stray access leaves its
# allocation and shows. CASES="'linear-*'" narrows it.
sanitize: $(SETUP)
	"$(PYTHON)" -m truewarp build
	for tool in memcheck racecheck; do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
	    --target-processes application-only --kernel-name 'regex=truewarp|^(linear|attention|join|paginate|[a-z]*_gradients)_kernel' \
	    "$(PYTHON)" tests/ops/small_cases.py $(CASES) || exit; \
	done

lint: $(SETUP)
	"$(PYTHON)" -m ruff check .
	"$(PYTHON)" -m ruff format --check .
	"$(PYTHON)" -m mypy

setup: $(SETUP)

# A machine with a GPU and no CUDA compiler gets one from NVIDIA's wheels.
.venv/ready: EXTRAS = models,dev$(shell command -v nvidia-smi >/dev/null && ! command -v nvcc >/dev/null && echo ,nvcc)
.venv/ready: pyproject.toml
	python3 -c 'import sys; sys.version_info >= (3, 11) or sys.exit("truewarp needs Python 3.11 or newer")'
	python3 -m venv .venv
	.venv/bin/python -m pip install --quiet '$(TORCH)' --editable '.[$(EXTRAS)]'
	touch $@
