PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := -m pytest --nbval --nbval-current-env -n 2 --dist loadscope

.PHONY: lab test lint bench notebooks

lab: $(VENV)/.installed
	$(BIN)/jupyter lab notebooks/00_quickstart.ipynb $(LAB_FLAGS)

test: $(VENV)/.installed
	$(BIN)/python $(PYTEST)

lint: $(VENV)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed
	for script in benchmarks/bench_*.py; do $(BIN)/python $$script || exit 1; done

notebooks: $(VENV)/.installed
	$(BIN)/python tools/run_notebooks.py

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Use Python 3.11+: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
