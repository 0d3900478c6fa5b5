PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FOLDERS := export graph models ops rewrites tools verification
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-slow test-hosts test-library test-long test-cuda lint format bench gpu-report mutants conformance table clean

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-base: pyproject.toml ops/bridge/shim.c | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/has-%: pyproject.toml ops/bridge/shim.c | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

demo: $(VENV)/has-base
	$(BIN)/opwright rewrite models/examples/masked_fill.onnx --fuse -o build/demo.onnx
	$(BIN)/opwright run build/demo.onnx
	$(BIN)/opwright bench models/examples/masked_fill.onnx build/demo.onnx --shape x=2048,2048

test: $(VENV)/has-test
	$(BIN)/pytest -n 2

test-slow: $(VENV)/has-test
	$(BIN)/pytest -m slow
	$(MAKE) test-cuda MARKS=slow

test-hosts: $(VENV)/has-test $(VENV)/has-bench
	$(BIN)/pytest -m slow tests/hosts/test_old_onnxruntime.py

test-library: $(VENV)/has-test $(VENV)/has-bench
	$(BIN)/pytest -m slow -rs $(addprefix tests/hosts/test_,library_hosts.py recipes.py installing_beside.py)

test-long: $(VENV)/has-test
	HYPOTHESIS_PROFILE=long NUMBA_BOUNDSCHECK=1 $(BIN)/pytest --timeout 0 tests/ops tests/api/test_random_graphs.py

MARKS ?= not slow
test-cuda: $(VENV)/has-cuda-test
	$(BIN)/pytest -m '$(MARKS)' tests/ops/cuda/test_*.py

# mypy and import-linter need the folders laid out as they are installed.
lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/linked && mkdir -p build/linked/opwright
	cd build/linked/opwright && ln -s ../../../api/*.py $(addprefix ../../../,$(FOLDERS)) .
	cd build/linked && $(abspath $(BIN))/mypy --strict --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p opwright
	cd build/linked && $(abspath $(BIN))/lint-imports --config ../../pyproject.toml --no-cache

format: $(VENV)/has-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/has-bench
	$(BIN)/python -m opwright.tools.benchmarks $(SUITES)

# This installs nothing. It runs a copy of the source, laid out as it would be installed.
gpu-report:
	rm -rf build/report/opwright && mkdir -p build/report/opwright
	cp -r api/*.py $(FOLDERS) build/report/opwright
	cd build/report/opwright/ops/bridge && rm -f *.so && $(CC) -O2 -shared -fPIC shim.c -o _shim.so
	cd build/report && OPWRIGHT_CACHE_DIR=kernels $(or $(abspath $(wildcard $(BIN)/python)),$(PYTHON)) \
		-m opwright.tools.gpu.report ../gpu-report.md

mutants: $(VENV)/has-mutants
	$(BIN)/python -m opwright.tools.mutants $(MODELS)

RUNTIMES ?= cpu openvino
conformance: $(VENV)/has-conformance
	$(BIN)/python -m opwright.tools.targets.conformance $(RUNTIMES) --only '$(ONLY)'

table: $(VENV)/has-conformance
	$(BIN)/python -m opwright.tools.targets.tables $(TARGET) $(SOURCE)

clean:
	rm -rf build dist $(VENV)
