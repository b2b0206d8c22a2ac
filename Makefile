PYTHON ?= python3
BIN := .venv/bin
# The install compiles nothing, so without a cache every process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE
# Collecting only these files is faster, and needs none of the other tests' dependencies.
GPU_TESTS = $(shell grep -rlE --include='test_*.py' 'mark\.(gpu|simulated)' tests | sort)

.PHONY: demo quick test test-cpu test-gpu lint docs gpu

demo: .venv/installed
	$(BIN)/detsan demo

quick: .venv/installed
	$(BIN)/pytest --numprocesses 2 -m "not gpu and not slow"

test: test-cpu test-gpu

# Many tests wait for a process, so three workers keep two cores busy.
test-cpu: .venv/installed
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m "not gpu"

test-gpu: .venv/installed
	$(BIN)/pytest -m gpu -rfEs $(GPU_TESTS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Runs each command with the lower bounds of pyproject.toml, and on the newest Python.
.PHONY: lowest
lowest:
	test -x .venv-lowest/bin/pip || $(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install --quiet uv tomli
	.venv-lowest/bin/python tests/lowest.py

# Trains real frameworks under detsan. To run a part: make frameworks ONLY="rfdetr label"
.PHONY: frameworks
frameworks: .venv-frameworks/installed
	.venv-frameworks/bin/python benchmarks/frameworks/table.py $(ONLY)

docs: .venv/installed
	$(BIN)/python -m detsan.findings.reference > docs/rules.md

# On a machine with a CUDA device. It installs nothing, and uses .venv only if that is set up.
# The timings run even if a test fails, and are limited so that everything takes under 8 minutes.
gpu: GPU_PYTHON = $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))
gpu: export PYTHONPATH := $(CURDIR)/src:$(CURDIR)/tests$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu:
	$(GPU_PYTHON) -c "import fakecuda, torch; print(torch.__version__, torch.cuda.get_device_name())"
	status=0; tests="$(GPU_TESTS)"; \
	$(GPU_PYTHON) -c "import lightning, timm" || { \
		echo "Skipping the trainer's tests."; tests="$(filter-out tests/training/%,$(GPU_TESTS))"; }; \
	$(GPU_PYTHON) -m pytest -m gpu -q -rfEs $$tests || status=1; \
	$(GPU_PYTHON) benchmarks/overhead.py resnet50-amp --ready --seconds 90 || status=1; \
	$(GPU_PYTHON) benchmarks/overhead.py launch-bound --ready --seconds 30 || status=1; \
	exit $$status

.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@

.venv-frameworks/installed: pyproject.toml benchmarks/frameworks/requirements.txt
	test -x .venv-frameworks/bin/pip || $(PYTHON) -m venv .venv-frameworks
	.venv-frameworks/bin/pip install --quiet --no-compile --editable . \
		--requirement benchmarks/frameworks/requirements.txt
	touch $@
