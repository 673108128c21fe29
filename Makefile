# Each target does its own set-up, which runs again only when the dependencies change.

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
JOBS ?= 2
SEEDS ?= 10000
PYTHON ?= python3

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt --editable
SERVE_EXTRAS := $(if $(shell command -v nvidia-smi),[cuda])
GPU_PYTHON := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
PYTEST := $(BIN)/python -m pytest
# Each worker takes whole files, since a file's tests share servers, and in the order that tests/conftest.py gives.
PARALLEL := --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder

.PHONY: serve test test-computing test-waiting test-quick lint test-gpu gpu-status simulate proto docs

serve: .venv/.serve-installed
	exec $(BIN)/spillover serve "$(MODEL)" $(ARGS)

test: lint
	scripts/install-servers.sh
	$(MAKE) --no-print-directory --jobs 2 --keep-going test-computing test-waiting

test-computing: .venv/.dev-installed
	$(PYTEST) $(PARALLEL) -m "not waits"

# These would leave a worker's core idle, so they get a process of their own.
test-waiting: .venv/.dev-installed
	$(PYTEST) --quiet -m waits

test-quick: .venv/.dev-installed
	$(PYTEST) $(PARALLEL) --quiet -m quick

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p spillover
	$(BIN)/lint-imports

# These two install nothing, so that they run offline.
test-gpu:
	$(GPU_PYTHON) -m tests.gpu.evidence run

gpu-status:
	@$(GPU_PYTHON) -m tests.gpu.evidence status

simulate: .venv/.dev-installed
	$(BIN)/python -m tests.simulation.run $(SEEDS)

proto: .venv/.dev-installed
	$(BIN)/python -m grpc_tools.protoc --proto_path=. --python_out=. --pyi_out=. --grpc_python_out=. \
		spillover/cluster/grpc/v1/inference.proto

docs: .venv/.dev-installed
	$(BIN)/python -m scripts.option_tables

.venv/.serve-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".$(SERVE_EXTRAS)"
	@touch $@

.venv/.dev-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[dev,mooncake-cpu,valkey,s3]"
	@# Only for its signatures, which the tests bind our calls to; its dependencies are CUDA's.
	$(BIN)/python -m pip install --disable-pip-version-check --no-deps --constraint constraints.txt flashinfer-python
	@touch $@

# pip comes last, so a set-up that failed half way is tried again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Spillover needs Python 3.11 or newer; name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
