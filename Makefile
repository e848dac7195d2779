# `make demo` and `make test` set up all that they need, in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmarks gpu

demo: .venv/core.installed
	$(BIN)/fedkeel demo

# There is a worker for each core, so threads within one would only wait for each other.
# Tests start many processes, which share the bytecode.
test: .venv/test.installed
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# DATA is the folder of public tables that docs/api.md describes.
benchmarks: .venv/test.installed
	sh benchmarks/peers/setup
	$(BIN)/python -m benchmarks $(DATA)

# On a machine with an NVIDIA GPU. JAX would otherwise claim most of its memory, and leave PyTorch none.
gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
gpu: .venv/test.installed
	nvidia-smi --list-gpus
	$(BIN)/python -m pip install --quiet 'jax[cuda13]'
	$(BIN)/python -c "import jax, torch; jax.devices('gpu'); torch.ones(1, device='cuda')"
	$(BIN)/pytest -q tests/contract tests/networks tests/pytorch
	$(BIN)/python -m benchmarks.rounds --gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/test.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	touch $@ .venv/core.installed
