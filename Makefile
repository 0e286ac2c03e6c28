# Each target sets up .venv for itself. Needs Python 3.11 or newer.
PYTHON ?= python3
SEED ?= 0
DEVICE ?= cuda
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# Few of the installed modules are ever imported, so each is compiled on first use, and must then be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-gpu gpu pytest lint docs benchmark

demo: .venv/.train
	$(BIN)/sparring train kuhn-lm --seed $(SEED) --out runs/demo --force
	$(BIN)/sparring exploit kuhn runs/demo

# The quick tier. Linting keeps only one core busy, so the tests start beside it.
test: .venv/.dev
	$(MAKE) --no-print-directory --jobs 2 lint pytest

# Adds real models, clusters, browsers, the benchmarks and the manual's commands.
test-all: test .venv/verl .venv/openenv .venv/gem
	$(BIN)/pytest --numprocesses 2 -m slow

# With BIN=FOLDER it takes the Python that is there and installs nothing, for a machine without a network.
test-gpu: gpu $(if $(filter .venv/bin,$(BIN)),.venv/.dev)
	$(BIN)/python -m tests.gpu.run --device $(DEVICE)

# Asks the driver, so that nobody waits for an install only to be refused.
gpu:
	@test "$(DEVICE)" = cpu || nvidia-smi --list-gpus 2>/dev/null || { echo 'nvidia-smi finds no GPU. `make test-gpu DEVICE=cpu` tries the same steps without one.' >&2; exit 1; }

pytest: .venv/.dev
	$(BIN)/pytest --numprocesses 2 -m 'not slow'

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.docs
	$(BIN)/mkdocs build

benchmark: .venv/.dev
	$(BIN)/python benchmarks/update_speed.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

.venv/.train .venv/.dev .venv/.docs: .venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[train,$*]'
	@touch $@

# verl asks for older versions than constraints.txt has, so it gets a folder that only its own tests import from.
.venv/verl: tests/bridges/verl-requirements.txt | $(BIN)/python
	rm -rf $@
	$(PIP) --no-deps --target $@ --requirement $<

# OpenEnv's server needs mcp 1, and we need mcp 2. So it gets a folder too, and none of our constraints.
.venv/openenv: tests/games/openenv-requirements.txt | $(BIN)/python
	rm -rf $@
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $@ --requirement $<

# GEM would hold nltk and reasoning-gym at old versions, and Python below 3.12.1. Its games need none of that.
.venv/gem: | $(BIN)/python
	$(PIP) --no-deps --ignore-requires-python --target $@ gem-llm==0.1.0
