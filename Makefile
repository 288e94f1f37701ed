PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-docs lint generated benchmarks

demo: $(VENV)/installed
	$(BIN)/sparsedeploy demo

test: $(VENV)/installed-test
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto -m "not docs"

# Runs every command and code sample in the manual.
test-docs: $(VENV)/installed-test
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto -m docs

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

generated: $(VENV)/installed
	$(BIN)/sparsedeploy demo -o generated
	rm -f generated/*.csv generated/*.previous.json

# Prints the tables of docs/benchmarks.md. Needs the reference data in ../shared.
benchmarks: $(VENV)/installed-benchmarks
	set -e; for script in $(filter-out %/common.py,$(wildcard benchmarks/*.py)); do $(BIN)/python $$script; done

$(VENV)/created:
	@$(PYTHON) -c '' 2>/dev/null || { echo "$(PYTHON) is not on PATH: install it from python.org or with 'uv python install $$(cat .python-version)', or set PYTHON to its path." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	touch $@

$(VENV)/installed: $(VENV)/created pyproject.toml
	$(BIN)/pip install -q -e .
	touch $@

# Installs the optional dependencies of that name in pyproject.toml.
$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
