PYTHON ?= python3
BIN := .venv/bin
# anndata may hold pandas back, so tables are read with the newest pandas too.
NEWEST := .venv/newest

.PHONY: test docs wheel demo

test: .venv/.installed docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
	OMP_NUM_THREADS=1 PYTHONPATH=$(NEWEST) $(BIN)/pytest tests/io/test_tables.py tests/data/test_meaning.py

docs: .venv/.installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

wheel: .venv/.installed
	.ci/wheel $(BIN)/python

demo: .venv/.installed
	$(BIN)/warpfit demo

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[test]'
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(NEWEST) pandas
	touch $@
