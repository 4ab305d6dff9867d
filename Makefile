PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
STACKS ?= /var/tmp/trainmark-test-stacks
SAMPLES ?= ../shared/samples

.PHONY: install run test test-cluster lint check-samples bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

run: install
	$(BIN)/trainmark run --quick

test: install
	$(BIN)/python -m pytest

test-cluster: install
	tests/cluster/testbed install
	tests/cluster/install-stacks $(STACKS)
	TRAINMARK_TEST_STACKS='$(STACKS)' $(BIN)/python -m pytest -m cluster

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-samples: install
	TRAINMARK_SAMPLES='$(SAMPLES)' $(BIN)/python -m pytest -m samples

bench: install
	$(BIN)/python benchmarks/loop_overhead.py
	$(BIN)/python benchmarks/start_up.py
	$(BIN)/python benchmarks/quick_suite.py
	$(BIN)/python benchmarks/synthetic.py
	$(BIN)/python benchmarks/strategies.py
	$(BIN)/python benchmarks/large_sets.py
	$(BIN)/python -m pip install --quiet nvidia-dali-cuda130
	$(BIN)/python benchmarks/input_pipelines.py
