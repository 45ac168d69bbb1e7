PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test test-long bench

demo: .venv/ready
	$(BIN)/python examples/finetune_gpt2.py

test: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2 --dist loadfile

test-long: .venv/ready
	SHARDLANG_TESTS=long $(BIN)/pytest -q -n 2 --dist loadfile --timeout 7200

bench: .venv/ready
	$(BIN)/python examples/benchmarks/run.py

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
