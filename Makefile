PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/medcss demo demo

test: .venv/monailabel-installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

# The server is tested with MONAI Label's client, which needs none of that package's many dependencies.
.venv/monailabel-installed: .venv/installed
	$(BIN)/python -m pip install --quiet --no-deps monailabel==0.8.5
	touch $@
