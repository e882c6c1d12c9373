PYTHON ?= python3
BIN := .venv/bin
# anndata may hold pandas back, so tables are read with the newest pandas too.
NEWEST := .venv/newest
OLDEST := .venv/oldest
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
SERIAL := OMP_NUM_THREADS=1 $(BIN)/pytest --quiet
# The sanitizer must load first, and needs the C++ library with it to follow exceptions.
SANITIZER = $(wildcard $(foreach name,libasan.so libstdc++.so,$(shell g++ -print-file-name=$(name))))
SANITIZED = LD_PRELOAD="$(SANITIZER)" ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1

.PHONY: test suite extras kernels oldest docs wheel demo

# The extras use one core, so they run beside the suite.
test: .venv/.installed .venv/.hip
	$(MAKE) --no-print-directory --jobs 2 extras suite

suite: .venv/.installed .venv/.hip
	$(PYTEST) -m "not emulated"

extras: .venv/.installed docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(SANITIZED) $(SERIAL) -m emulated tests/ops tests/products tests/runtime
	PYTHONPATH=$(NEWEST) $(SERIAL) tests/io/test_tables.py tests/data/test_meaning.py

kernels: .venv/.installed .venv/.hip
	ALL_GPUS=1 $(PYTEST) tests/ops/test_compiling.py tests/ops/test_hip.py
	$(SANITIZED) $(PYTEST) --emulate -m emulated tests/ops tests/linalg \
	  $(addprefix tests/products/,test_batched_gemm.py test_gemv_and_ger.py sparse) \
	  --ignore tests/products/sparse/test_at_scale.py

# The tests again, on the lowest version of each dependency that pyproject.toml allows.
oldest: .venv/.installed
	$(PYTHON) -m venv $(OLDEST)
	sed -n '/^dependencies/,/^# mkdocstrings/p' pyproject.toml | grep -oE '[a-z0-9-]+>=[0-9.]+' \
	  | sed 's/>=/==/' >$(OLDEST)/constraints.txt
	$(OLDEST)/bin/pip install --quiet --constraint $(OLDEST)/constraints.txt --editable '.[test]'
	$(subst $(BIN),$(OLDEST)/bin,$(PYTEST))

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

# AMD's compiler, which needs no GPU. Without it, tests/ops/test_hip.py skips and says why.
.venv/.hip: | .venv/.installed
	if command -v micromamba >/dev/null; then \
	  micromamba create --yes --quiet --prefix $(CURDIR)/.venv/hip --channel conda-forge \
	    --override-channels hip-runtime-amd=6.3.3 && touch $@ || echo "hipRTC could not be installed"; \
	fi
