# Each target sets up what it needs inside this directory, with no sudo.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
UV := .uv/bin/uv
# Apart from the lock, where tf-agents' pins would hold it back.
MYPY := mypy@2.5.0

.PHONY: install demo test test-all lint lock

install: $(VENV)/.installed

demo: install
	$(BIN)/compiler-opt demo --output_dir demo

PYTEST = $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal -q $(TESTS)

test: install
	$(PYTEST) -m 'not slow'

test-all: install
	$(PYTEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(UV) tool run --quiet --python $(BIN)/python $(MYPY) --python-executable $(BIN)/python
	$(BIN)/lint-imports

lock: $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.10 --all-extras --group dev \
	  --custom-compile-command 'make lock' pyproject.toml -o requirements.txt

# uv, because pip cannot override the versions that tf-agents pins.
$(UV):
	$(PYTHON) -m venv .uv
	.uv/bin/python -m pip install --quiet uv

# The launcher starts once for each file of a build, so it needs its bytecode.
$(VENV)/.installed: requirements.txt overrides.txt pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python .uv/bin/python $(VENV)
	$(UV) pip install --quiet --python $(VENV) --compile-bytecode --no-deps -r requirements.txt -e . \
	  $$($(BIN)/python -c 'import sys; print("--override overrides.txt" * (sys.version_info >= (3, 12)))')
	$(BIN)/python -m compileall -q compiler_opt
	touch $@
