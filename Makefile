# Every target sets up what it needs under .venv/, .envs/ and build/.
# A distribution's Python is built with optimisation, as users' are. pyenv's is not, by default.
PYTHON ?= $(shell /usr/bin/python3 -c 'import ensurepip, tomllib' 2> /dev/null && echo /usr/bin/)python3
BIN := $(CURDIR)/.venv/bin
PYTEST := $(BIN)/python -m pytest -q -n2
CUDA_PYTHON := $(CURDIR)/.envs/cuda/bin/python
# GPU_PYTHON=python3 uses that interpreter's own torch. It needs requirements/test.txt and NumPy.
GPU_PYTHON ?= $(CUDA_PYTHON)
NEIGHBOURS_PYTHON := $(CURDIR)/.envs/neighbours/bin/python
STANDIN := $(CUDA_PYTHON) -m tools.standin
NATIVE_SOURCES = $(shell find benchmarks csrc examples tests -name build -prune -o \
                   \( -name '*.cpp' -o -name '*.cu' -o -name '*.h' \) -print)
FUZZ_RUNS ?= 10000000
SOAK_SECONDS ?= 60
VALUE_TESTS := buffers compiled_views defaults gradients in_place out pickle shapes stored transforms
TRITON ?= 3.5 3.6 3.7 3.8 3.9
# PyPI's torch for Linux is a CUDA build of gigabytes. With uv on the path and UV_TORCH_BACKEND=cpu,
# every environment but .envs/cuda gets PyTorch's own CPU build.
CPU_TORCH = $(if $(UV_TORCH_BACKEND),uv pip install --quiet --python $(1) $$(grep '^torch==' $(2)))

# The tests start hundreds of interpreters.
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(BIN):$(PATH):$(CURDIR)/.envs/nvcc/bin
export TORCH_DLPACK_EXT_CACHE_DIR ?= $(CURDIR)/build/cache

.PHONY: demo test test-all fallbacks neighbours cuda gpu matrix environments nvcc lint docs reference format bench opinfo views tvm-ffi triton mutants fuzz soak sanitize library

demo: library
	$(BIN)/python examples/tvm_ffi_kernel/demo.py
	$(BIN)/python examples/operators/demo.py

test: library
	DIFFERENTIAL_STEP=3 $(PYTEST) -m "not slow"

# With the slow tests, all seeded programs, and both ways that a user's machine may fall back to.
test-all: library fallbacks
	$(BIN)/python -m tools.matrix --no-test 2.16
	$(PYTEST)

# The table's contract on the ATen path, and the values of operators without our library.
fallbacks: library
	TORCH_DLPACK_EXT_FORCE_ATEN=1 $(PYTEST) -m "contract and not once"
	TORCH_DLPACK_EXT_DISABLE=1 $(PYTEST) -m "not once and not slow" -k "not accelerated" \
	  $(VALUE_TESTS:%=tests/operators/test_%.py)

neighbours: .envs/neighbours/ready
	$(NEIGHBOURS_PYTHON) -m torch_dlpack_ext build > /dev/null
	$(NEIGHBOURS_PYTHON) -m pytest -v tests/neighbours

cuda: .envs/cuda/ready
	$(CUDA_PYTHON) -m torch_dlpack_ext build > /dev/null
	$(STANDIN) -m pytest -q -n2 tests/cuda
	TORCH_DLPACK_EXT_FORCE_ATEN=1 $(STANDIN) -m pytest -q -n2 -m contract tests/cuda
	$(STANDIN) examples/tvm_ffi_kernel/side_stream.py

gpu: $(if $(filter $(CUDA_PYTHON),$(GPU_PYTHON)),.envs/cuda/ready)
	$(GPU_PYTHON) -c "import torch; assert torch.cuda.is_available(), 'no GPU; try make cuda'"
	$(GPU_PYTHON) -m torch_dlpack_ext build > /dev/null
	$(GPU_PYTHON) -m pytest -q -rs tests/cuda
	$(GPU_PYTHON) -m benchmarks --only cuda triton

# TORCH="2.4 2.9" picks versions.
matrix: .venv/ready
	$(BIN)/python -m tools.matrix $(TORCH)

environments: .venv/ready
	$(BIN)/python -m tools.matrix --no-test $(TORCH)

# For the examples' CUDA kernels in `make cuda`, on a machine without the toolkit.
nvcc:
	command -v nvcc || micromamba create -qy -p $(CURDIR)/.envs/nvcc -c conda-forge cuda-nvcc-impl=13.0

# The stand-in's headers come with CUDA's wheels.
lint: .venv/ready .envs/cuda/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/python -m tools.tidy

docs: .venv/ready
	$(BIN)/python -m tools.docs

reference: .venv/ready
	$(BIN)/python -m tools.reference

format: .venv/ready
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(NATIVE_SOURCES)

# A missed target does not stop the later rows.
bench: library .envs/cuda/ready .envs/neighbours/ready
	$(BIN)/python -m tools.matrix --no-test 2.9
	failed=0; \
	$(BIN)/python -m benchmarks || failed=1; \
	$(CUDA_PYTHON) -m benchmarks --only accelerate training operators --chart docs/calls.svg || failed=1; \
	$(NEIGHBOURS_PYTHON) -m benchmarks --only libraries || failed=1; \
	$(STANDIN) -m benchmarks --only cuda triton || failed=1; \
	.envs/2.9*/bin/python -m benchmarks --only calls slots || failed=1; \
	exit $$failed

opinfo: library
	OPINFO=all $(PYTEST) -n0 tests/operators/test_opinfo.py

views: library
	VIEW_PROGRAMS_TIMES=30 $(PYTEST) tests/operators/test_compiled_views.py -k seeded

# Our differential test on every release that we know, and tvm-ffi's own tests on the newest.
tvm-ffi: library
	TVM_FFI_RELEASES=all $(PYTEST) tests/tvm_ffi_calls -k against_stock_torch
	$(BIN)/python -m tools.tvm_ffi_tests

# TRITON="3.6" picks releases. Each is installed beside the environment's own.
triton: .envs/cuda/ready
	$(CUDA_PYTHON) -m torch_dlpack_ext build > /dev/null
	for release in $(TRITON); do \
	  folder=$(CURDIR)/build/releases/triton-$$release; \
	  test -d $$folder || $(CUDA_PYTHON) -m pip install -q --no-deps -t $$folder "triton==$$release.*"; \
	  PYTHONPATH=$$folder TRITON_PROGRAMS=30 $(STANDIN) -m pytest -q -n2 tests/cuda/test_triton.py || exit; \
	done

mutants: .envs/cuda/ready
	$(STANDIN) -m tools.mutants

fuzz: library
	PYTHONPATH=. $(BIN)/python tests/stress/fuzz.py $(FUZZ_RUNS)

soak: library
	PYTHONPATH=.:tests $(BIN)/python tests/stress/soak.py $(SOAK_SECONDS)

# TESTS="tests/table" picks tests.
sanitize: .venv/ready
	$(BIN)/python -m tools.sanitize $(TESTS)

library: .venv/ready
	@$(BIN)/python -m torch_dlpack_ext build > /dev/null

.venv/ready: pyproject.toml $(wildcard requirements/*.txt)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(call CPU_TORCH,$(BIN)/python,requirements/dev.txt)
	$(BIN)/python -m pip install --quiet -r requirements/dev.txt
	TORCH_DLPACK_EXT_NO_BUILD=1 $(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

.envs/cuda/ready: pyproject.toml requirements/cuda.txt requirements/test.txt
	test -x $(CUDA_PYTHON) || $(PYTHON) -m venv .envs/cuda
	$(CUDA_PYTHON) -m pip install --quiet -r requirements/cuda.txt
	TORCH_DLPACK_EXT_NO_BUILD=1 $(CUDA_PYTHON) -m pip install --quiet --no-deps --editable .
	touch $@

.envs/neighbours/ready: pyproject.toml requirements/neighbours.txt
	test -x $(NEIGHBOURS_PYTHON) || $(PYTHON) -m venv .envs/neighbours
	$(call CPU_TORCH,$(NEIGHBOURS_PYTHON),requirements/neighbours.txt)
	$(NEIGHBOURS_PYTHON) -m pip install --quiet -r requirements/neighbours.txt
	TORCH_DLPACK_EXT_NO_BUILD=1 $(NEIGHBOURS_PYTHON) -m pip install --quiet --no-deps --editable .
	touch $@

include tools/release.mk
include tools/systems.mk
