# Written for GNU make 3.81, which is what macOS ships.

BIN = .venv/bin
PYTHONS = $(if $(PYTHON),$(PYTHON),python3 python3.13 python3.12 python3.11)
SUITABLE = import sys, ensurepip; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))

EXECUTORCH = $$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/executorch
# ExecuTorch's CMake package looks for its Python on the PATH.
CONFIGURE = PATH="$(CURDIR)/$(BIN):$$PATH" cmake -S native -B native/build --log-level=WARNING -Dexecutorch_DIR="$(EXECUTORCH)/share/cmake"

.PHONY: demo test lint device-check native native-tests native-lint swift-tests swift-lint

demo: out/demo.pte
	echo "What is the capital of France?" | $(BIN)/ane-llama chat -m $< --temperature 0 --n_steps 48

out/demo.pte: .venv/installed
	mkdir -p out
	$(BIN)/ane-llama export -c HuggingFaceTB/SmolLM2-135M-Instruct -n $@ --coreml-quantize c4w --calibration_tokens 2048

test: .venv/installed
	@if command -v $(CXX) >/dev/null && native/dependencies; then $(MAKE) native-tests; \
	else echo "There is no C++ compiler, or no CMake, so the C++ runner's tests are skipped."; fi
	@if swift --version 2>&1 | grep -Eq 'Swift version ([6-9]|[1-9][0-9])\.'; then $(MAKE) swift-tests; \
	else echo "There is no Swift 6 compiler, so the Swift package's tests are skipped."; fi
	$(BIN)/python -m pytest

native: .venv/installed
	native/dependencies
	$(CONFIGURE)
	MAKEFLAGS=--no-print-directory cmake --build native/build --parallel 2 --target ane-llama-run

native-tests: .venv/installed
	native/dependencies
	$(CONFIGURE) -DANE_LLAMA_PROBE=ON
	MAKEFLAGS=--no-print-directory cmake --build native/build --parallel 2

# The core is checked as the one unit that it is compiled as.
native-lint: native-tests
	native/dependencies clang-tidy
	clang-tidy --quiet -p native/build native/build/CMakeFiles/core.dir/Unity/*.cxx native/src/step/executorch_engine.cpp native/run/*.cpp tests/native/probe.cpp

# It only builds them. They need exported files, so pytest runs them.
swift-tests: .venv/installed
	ANE_LLAMA_EXECUTORCH="$(EXECUTORCH)" swift build --build-tests -debug-info-format none

swift-lint:
	swift format lint --strict --recursive Package.swift swift

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

device-check: .venv/installed
	$(BIN)/python benchmarks/device_check.py $(ARGS)

$(BIN)/python:
	@for python in $(PYTHONS); do \
		if "$$python" -c '$(SUITABLE)' 2>/dev/null; then exec "$$python" -m venv .venv; fi; \
	done; \
	echo "No Python 3.11 to 3.13 with venv was found (tried: $(PYTHONS))." >&2; \
	echo "Install one (macOS: brew install python@3.13; Debian: apt install python3-venv)," >&2; \
	echo "or name it: make PYTHON=/path/to/python3.13 $(MAKECMDGOALS)" >&2; \
	exit 1

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@
