PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e

.PHONY: demo demo-kafka test test-outside lint bench bench-growth chaos

demo: $(VENV)/.base
	$(BIN)/stepseal demo

demo-kafka: $(VENV)/.base
	$(BIN)/python infra/demo_kafka.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 3 --dist loadfile -m "not outside" $(ARGS)

# Slow tests against other programs. .ci/run installs what they need.
test-outside: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile -m outside --timeout 900 $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(if $(CORPUS),--corpus "$(CORPUS)") $(ARGS)

bench-growth:
	$(MAKE) bench ARGS="growth $(ARGS)"

chaos: $(VENV)/.dev
	$(BIN)/python -m tests.faults.chaos --faults 100 $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing stepseal into $(VENV)"
	$(INSTALL) .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing stepseal and its test tools into $(VENV)"
	$(INSTALL) ".[dev]"
	@touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(INSTALL) ".[bench]"
	@touch $@
