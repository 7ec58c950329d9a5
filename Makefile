# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
CARD ?= build/card
DRAWS ?= 2000
SOURCES := pyproject.toml setup.py csrc/CMakeLists.txt csrc/zig.cmake csrc/gates.h $(wildcard csrc/core/* csrc/python/*)
PYTEST_ON_CARD := CARD=$(CARD) PYTHON=$(BIN)/python OMP_NUM_THREADS=1 tests/card/python -m pytest -q \
	-n auto --maxprocesses 8 --dist worksteal -p no:benchmark

.PHONY: demo quick test lint bench sanitize test-card test-package test-ports

demo: $(VENV)/installed
	$(BIN)/seq2seq demo

# One thread a worker: tests that need more ask for them.
test: lint
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n auto --maxprocesses 8 \
		--dist loadfile -p no:benchmark

quick: lint
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2 -p no:benchmark \
		tests/gru tests/loss -k "not (triton or cuda or test_graphs or compile or ddp)"

# The GPU code on simulated cards, under the oldest CUDA build of PyTorch that is supported.
test-card: $(VENV)/tools $(CARD)/lib/libcuda.so.1
	$(PYTEST_ON_CARD) -m "not gpu" tests/card
	SIMULATED_CARD_REHEARSES=1 $(PYTEST_ON_CARD) -m gpu

# A wheel built from the source archive, tested away from the source tree.
test-package: $(VENV)/tools
	rm -rf build/package
	$(BIN)/python -m build --quiet --outdir build/package
	$(BIN)/pip install -q --no-deps --target build/package/site build/package/*.whl
	cd build/package/site && PYTHONPATH=. $(BIN)/python $(CURDIR)/tests/installed.py

# Builds for Windows and macOS, and installs with no compiler. Needs Wine and micromamba.
test-ports: $(VENV)/tools
	$(BIN)/pip install -q --group ports
	PATH="$(BIN):$$PATH" $(BIN)/python -m pytest -q -n 2 -p no:benchmark tests/ports/test_*.py

lint: $(VENV)/tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# OpenVINO comes without its dependencies, of which it needs only NumPy; the other is telemetry.
bench: $(VENV)/tools
	$(BIN)/pip install -q --no-deps openvino
	mkdir -p build
	$(BIN)/python -m pytest -q benchmarks --benchmark-quiet --benchmark-json build/timings.json
	$(BIN)/python -m benchmarks.cpu.report build/timings.json

# The core alone under ThreadSanitizer; then the C library, and the extension in a copy of the
# package, under AddressSanitizer and UBSan. Needs GCC.
sanitize: $(VENV)/tools
	$(BIN)/pip install -q cmake
	$(BIN)/cmake -S tests/backends/cpu -B build/core -DCMAKE_CXX_FLAGS="-O2 -g1 -fsanitize=thread"
	$(BIN)/cmake --build build/core --parallel 2
	build/core/core_test
	$(BIN)/cmake -S tests/c -B build/c \
		-DCMAKE_CXX_FLAGS="-g1 -fsanitize=address,undefined -fno-sanitize-recover=all -DFASTGRU_SANITIZE"
	$(BIN)/cmake --build build/c --parallel 2
	build/c/c_test $(DRAWS)
	$(BIN)/pip install -q --no-deps --upgrade --target build/sanitized . \
		--config-settings cmake.define.FASTGRU_SANITIZE=ON
	cd build/sanitized && ASAN_OPTIONS=detect_leaks=0 FASTGRU_DRAWS=$(DRAWS) OMP_WAIT_POLICY=passive \
		LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		PYTHONPATH=.:$(CURDIR) $(BIN)/python -m pytest -q -s --import-mode=append \
		-k "cpu and not neon" $(addprefix $(CURDIR)/tests/,backends/cpu test_properties.py test_edits.py gru/test_errors.py)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q "pip>=25.1"

$(VENV)/installed: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install -q --group torch -e .
	touch $@

$(VENV)/tools: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install -q --group dev -e ".[translate]"
	$(BIN)/pip install -q --no-deps --group loops
	touch $@ $(VENV)/installed

# Without their dependencies, which are gigabytes of NVIDIA's libraries.
$(CARD)/installed: pyproject.toml | $(BIN)/python
	rm -rf $(CARD)/site $(CARD)/headers
	$(BIN)/pip install -q --no-deps --no-compile --target $(CARD)/site --group card
	$(BIN)/pip install -q --no-deps --no-compile --target $(CARD)/headers --group card-headers
	touch $@

$(CARD)/lib/libcuda.so.1: $(CARD)/installed tests/card/build.py $(wildcard tests/card/libraries/*)
	$(BIN)/python tests/card/build.py $(CARD)
