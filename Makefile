PYTHON ?= python3
BIN := .venv/bin
# The install compiles nothing, so without a cache every process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE
# Collecting only these files is faster, and needs none of the other tests' dependencies.
GPU_TESTS = $(shell grep -rlE --include='test_*.py' 'mark\.(gpu|simulated)' tests | sort)

.PHONY: demo test lint docs gpu

demo: .venv/installed
	$(BIN)/detsan demo

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 -m "not gpu"
	$(BIN)/pytest --numprocesses 2 -m gpu -rfEs $(GPU_TESTS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs the lower bounds of pyproject.toml, with two versions of torch, and runs each command.
.PHONY: lowest
lowest:
	test -x .venv-lowest/bin/pip || $(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install --quiet uv tomli
	.venv-lowest/bin/python tests/lowest.py

docs: .venv/installed
	$(BIN)/python -m detsan.findings.reference > docs/rules.md

# On a machine with a CUDA device.
gpu: .venv/installed
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(BIN)/pytest -m gpu
	$(BIN)/python benchmarks/overhead.py launch-bound
	$(BIN)/python benchmarks/overhead.py resnet

.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@
