PYTHON ?= python3
VENV ?= .venv
NEWEST_VENV ?= .venv-newest
LOWEST_VENV ?= .venv-lowest
BIN := $(VENV)/bin
PARALLEL ?= --numprocesses 2 --dist loadfile --no-loadscope-reorder
QUICK := -m "not gpu and not slow"
INSTALLED := $(VENV)/.installed

# The tests start hundreds of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-quick test-newest test-lowest test-gpu lint check-wheel venv-newest venv-lowest

run: $(INSTALLED)
	$(BIN)/python -m ddp_lab workload=reducer device=cpu workload.param_count=64 workload.param_mib=0.0625 \
		bucket_cap_mb=0.05,25 repeat=auto repeat_max_s=50 -m

test: $(INSTALLED)
	$(BIN)/python -m pytest $(PARALLEL)

test-quick: $(INSTALLED)
	$(BIN)/python -m pytest $(PARALLEL) $(QUICK)

test-newest: venv-newest
	$(NEWEST_VENV)/bin/python -m pytest $(PARALLEL) $(QUICK)

test-lowest: venv-lowest
	$(LOWEST_VENV)/bin/python -m pytest $(PARALLEL) $(QUICK)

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

# What users get today. It is resolved on every call, since that changes while this repository does not.
venv-newest: $(NEWEST_VENV)/bin/uv
	$< pip install --quiet --python $(NEWEST_VENV) --upgrade --editable ".[test]"
	$< pip list --quiet --python $(NEWEST_VENV) --format freeze | grep -E '^(torch|transformers|numpy)=='

# Each declared dependency at its lower bound, and all else at its newest, as pip would leave an older environment.
venv-lowest: $(LOWEST_VENV)/bin/uv
	$< pip compile --quiet --python $(LOWEST_VENV) --resolution lowest-direct pyproject.toml \
		--extra kubeflow --extra mpi --extra slurm > $(LOWEST_VENV)/constraints.txt
	$< pip install --quiet --python $(LOWEST_VENV) --constraint $(LOWEST_VENV)/constraints.txt --editable ".[test]"
	$< pip list --quiet --python $(LOWEST_VENV) --format freeze | grep -E '^(torch|transformers|numpy)=='

%/bin/uv:
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet uv
