PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint docs accelerator-check

demo: .venv/base
	$(BIN)/cavia demo

test: .venv/dev
	$(BIN)/pytest -n 2 --dist loadfile

test-slow: .venv/dev
	$(BIN)/pytest -m slow

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# Open build/site/index.html. -E rereads every page, since the reference comes from the source.
docs: .venv/docs
	$(BIN)/sphinx-build -E -q -W --keep-going -c docs/_site -d build/doctrees . build/site

# Install the accelerator's JAX first: .venv/bin/pip install ".[cuda]", or ".[tpu]".
accelerator-check: .venv/base
	$(BIN)/python -m benchmarks.accelerator

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/docs: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[docs]"
	touch $@ .venv/base

.venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@ .venv/base
