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
PYTEST := $(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadfile
QUICK_TESTS := tests/simulation tests/kernels/test_cpu.py tests/storage_backends/test_file.py \
	$(patsubst %,tests/test_%.py,cli config_file docs engine options) \
	$(patsubst %,tests/cluster/test_%.py,calls chat generation parity text tiers) \
	$(patsubst %,tests/workers/test_%.py,masks model sampler scheduler) \
	$(patsubst %,tests/hicache/test_%.py,format policies store tree)

.PHONY: serve test test-quick lint test-gpu gpu-status simulate proto docs

serve: .venv/.serve-installed
	exec $(BIN)/spillover serve "$(MODEL)" $(ARGS)

test: lint
	scripts/install-servers.sh
	$(PYTEST)

test-quick: .venv/.dev-installed
	$(PYTEST) --quiet $(QUICK_TESTS)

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
