PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-avalanche docs

setup: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/limpet demo

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# Avalanche needs torchvision, and so a torch of its own: the oldest that limpet accepts.
.venv-avalanche/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-avalanche
	.venv-avalanche/bin/pip install --quiet --editable ".[avalanche]" \
		torch==2.9.0 torchvision==0.24.0 pytest
	touch $@

test-avalanche: .venv-avalanche/.installed
	.venv-avalanche/bin/pytest tests/integrations/test_avalanche.py

docs: setup
	$(BIN)/python docs/generate/api.py
	$(BIN)/python docs/generate/results.py
