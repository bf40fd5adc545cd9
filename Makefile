PYTHON ?= python3
BIN := .venv/bin
PYTHON_VERSION := $(strip $(shell cat .python-version))
UV := $(or $(shell command -v uv),.uv/bin/uv)
INSTALL := $(UV) pip install --python $(BIN)/python
# TensorRT-RTX and CuPy ship for Linux and Windows on x86-64 alone.
NVIDIA := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),rtx cu13)
extras = $(foreach extra,$(1),--extra $(extra))

# uv compiles nothing, so without bytecode every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest cmake gpu-check

# A .venv of another Python version, or whose interpreter is gone, is out of date.
ifneq ($(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_python_version())' 2>/dev/null),$(PYTHON_VERSION))
.PHONY: .venv/pyvenv.cfg
endif

demo: .venv/.demo
	$(BIN)/flawline demo

test: lint pytest cmake

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: .venv/.test
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal --durations 10

cmake:
	cmake -S . -B build
	cmake --build build --parallel 2

# Runs with $(PYTHON), and installs nothing.
gpu-check:
	PYTHONPATH=runtime:train:export:kernels:benchmarks:$$PYTHONPATH $(PYTHON) -m flawline_bench.gpu $(ARGS)

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv

# uv takes an installed interpreter, or else downloads one. An existing .venv is kept until it has one.
.venv/pyvenv.cfg: | $(UV)
	@{ $(UV) python find --system $(PYTHON_VERSION) || $(UV) python install --no-bin $(PYTHON_VERSION); } >/dev/null 2>&1 \
		|| { echo "error: Python $(PYTHON_VERSION) is not installed and uv can't download it; install it from python.org or with your package manager, and put python$(PYTHON_VERSION) on PATH" >&2; exit 1; }
	$(UV) venv --clear --python $(PYTHON_VERSION) .venv

.venv/.demo: pyproject.toml .venv/pyvenv.cfg | $(UV)
	$(INSTALL) -e . -r pyproject.toml $(call extras,$(NVIDIA))
	touch $@

.venv/.test: pyproject.toml .venv/pyvenv.cfg | $(UV)
	$(INSTALL) -e . -r pyproject.toml $(call extras,$(NVIDIA) export line bench dev)
	touch $@
