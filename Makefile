PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test test-gpu test-long bench

demo: .venv/ready
	$(BIN)/python examples/finetune_gpt2.py

test: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m compileall -q shardlang tests  # or each process of each test may compile them again
	$(BIN)/pytest -q -n 2 --dist loadfile
	SHARDLANG_TEST_DEVICE=away $(BIN)/pytest -q -n 2 --dist loadfile

# A GPU machine often has its own PyTorch and no network, so its Python is used if that has all that the tests need.
NEEDED := attrs, cloudpickle, hypothesis, pytest_timeout, rich, scipy, torch, transformers, xdist
GPU_TESTS := -m pytest -q -n auto --maxprocesses 8 --dist loadgroup --timeout 400

test-gpu: export SHARDLANG_TEST_DEVICE := cuda
test-gpu: export PYTHONPATH := $(CURDIR):$(PYTHONPATH)
test-gpu:
	if $(PYTHON) -c "import $(NEEDED); assert torch.cuda.is_available()"; then $(PYTHON) $(GPU_TESTS); \
	else $(MAKE) .venv/ready && $(BIN)/python $(GPU_TESTS); fi

test-long: .venv/ready
	SHARDLANG_TESTS=long $(BIN)/pytest -q -n 2 --dist loadfile --timeout 7200
	SHARDLANG_TESTS=long SHARDLANG_TEST_DEVICE=away $(BIN)/pytest -q -n 2 --dist loadfile --timeout 7200

bench: .venv/ready
	$(BIN)/python examples/benchmarks/run.py

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
