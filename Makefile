PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PARALLEL ?= --numprocesses 2 --dist loadfile --no-loadscope-reorder
INSTALLED := $(VENV)/.installed

# The tests start hundreds of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-quick test-gpu lint check-wheel

run: $(INSTALLED)
	$(BIN)/python -m ddp_lab workload=reducer bucket_cap_mb=25,100 -m

test: $(INSTALLED)
	$(BIN)/python -m pytest $(PARALLEL)

test-quick: $(INSTALLED)
	$(BIN)/python -m pytest $(PARALLEL) -m "not gpu and not slow"

test-gpu: $(INSTALLED)
	$(BIN)/python -m pytest -m gpu

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

check-wheel: $(INSTALLED)
	.ci/check-wheel $(abspath $(BIN))/python

$(INSTALLED): pyproject.toml constraints.txt
	@echo 'Installing torch and the other dependencies into $(VENV). The first time, that takes a few minutes.'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable ".[dev]"
	touch $@
