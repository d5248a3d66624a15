# Each target does its own set-up, in .venv. To pick the interpreter: make test PYTHON=python3.13
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test slow quick lint docs bench clean FORCE

demo: $(VENV)/demo.stamp
	$(BIN)/postbayes demo

test: $(VENV)/dev.stamp
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

slow: $(VENV)/dev.stamp
	$(BIN)/pytest -n 2 --dist loadfile -m slow

quick: $(VENV)/dev.stamp
	$(BIN)/pytest -n 2 --dist loadfile -m quick

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYRIGHT_PYTHON_IGNORE_WARNINGS=1 $(BIN)/pyright --pythonpath $(BIN)/python src
	$(BIN)/python tools/check_layers.py

docs: $(VENV)/dev.stamp
	$(BIN)/zensical build --strict

bench: $(VENV)/bench.stamp
	$(BIN)/python benchmarks/run.py $(ONLY)

clean:
	rm -rf .venv site .cache build dist .hypothesis .pytest_cache .ruff_cache

# Imports take four times as long without bytecode. pip compiles the dependencies, but not an editable package.
$(VENV)/demo.stamp: EXTRA = [plot]
$(VENV)/dev.stamp: EXTRA = [dev]
$(VENV)/bench.stamp: EXTRA = [bench]
$(VENV)/demo.stamp $(VENV)/dev.stamp $(VENV)/bench.stamp: pyproject.toml $(VENV)/python.stamp
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --compile --editable '.$(EXTRA)'
	$(BIN)/python -m compileall -q src
	@touch $@

# An environment is kept until PYTHON= names another interpreter. Its stamp says which one made it.
$(VENV)/python.stamp: $(if $(filter file,$(origin PYTHON)),,FORCE)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "postbayes needs Python 3.11 or newer, but '$(PYTHON) --version' says: $$($(PYTHON) --version 2>&1 | head -n 1)"; \
		echo "Name another interpreter, as in: make $(or $(MAKECMDGOALS),demo) PYTHON=python3.13"; \
		exit 1; } >&2
	@set -e; python="$$($(PYTHON) -c 'import sys; print(sys.base_prefix, sys.version)')"; \
	if [ "$$python" != "$$(cat $@ 2>/dev/null)" ]; then \
		echo "Setting up $(VENV) with $$($(PYTHON) --version). The first install takes a few minutes."; \
		$(PYTHON) -m venv $$([ -f $(VENV)/pyvenv.cfg ] && echo --clear) $(VENV); \
		echo "$$python" > $@; \
	fi
