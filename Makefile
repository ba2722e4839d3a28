# Each target sets up what it needs, in a virtual environment inside this folder.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test cluster bytecode lint wheels lowest bench

demo: .venv/.installed
	$(BIN)/ulterior demo

test: bytecode
	$(BIN)/pytest -n auto --dist worksteal -m "not cluster"

cluster: bytecode
	$(BIN)/pytest tests/cluster -m cluster

# Many tests start a new Python, which should not have to compile the source again.
bytecode: .venv/.installed-dev
	$(BIN)/python -m compileall -q src

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

wheels: .venv/.installed-dev
	UV=$(BIN)/uv .ci/wheels

lowest: .venv/.installed-dev
	UV=$(BIN)/uv .ci/lowest

bench: .venv/.installed-dev
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python .venv --compile-bytecode --editable ".[dev]"
	touch $@ .venv/.installed
