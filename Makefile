PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-heavy test-avalanche gpu docs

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

# The tests and benchmarks that need a GPU, on one. SmolLM2-135M is downloaded on first use.
gpu: export CUDA_VISIBLE_DEVICES ?= 0
gpu: setup
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit( \
		f"make gpu needs a CUDA GPU, and torch {torch.__version__} sees none. Use make test on a CPU.")'
	$(BIN)/pytest tests/heavy/test_device.py \
		tests/gradients/test_models.py::test_exact_fisher_on_cuda \
		tests/penalty/test_matching.py::test_another_device
	$(BIN)/python benchmarks/fisher.py --device cuda --rounds 3
	$(BIN)/python benchmarks/architectures.py --device cuda --rounds 3 --only small
	$(BIN)/python benchmarks/estimators.py --device cuda --rounds 3 --only costs
	$(BIN)/python benchmarks/steps.py --device cuda --rounds 3 --only diagonal kronecker floor
	$(BIN)/python benchmarks/limit.py --device cuda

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
