PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-heavy test-avalanche docs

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

# Real engines and pretrained models, which are downloaded on first use.
.venv/.heavy: .venv/.installed
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(BIN)/pip install --quiet --editable ".[dev,heavy]"
	touch $@

test-heavy: .venv/.heavy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile tests/heavy

# Avalanche needs torchvision, and so a torch of its own: the oldest that limpet accepts.
.venv-avalanche/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-avalanche
	.venv-avalanche/bin/pip install --quiet --editable ".[avalanche]" \
		torch==2.9.0 torchvision==0.24.0 pytest
	touch $@

test-avalanche: .venv-avalanche/.installed
	.venv-avalanche/bin/pytest tests/integrations/test_avalanche.py

.venv/.docs: .venv/.installed
	$(BIN)/pip install --quiet --editable ".[dev,docs]"
	touch $@

# Renews the page of results, and builds the site into site/. A broken link fails it.
docs: .venv/.docs
	$(BIN)/python docs/generate/results.py
	$(BIN)/python docs/generate/pages.py
	$(BIN)/zensical build --clean --strict
