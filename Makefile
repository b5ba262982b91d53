# Written for GNU make 3.81, which is what macOS ships.

BIN = .venv/bin
PYTHONS = $(if $(PYTHON),$(PYTHON),python3 python3.13 python3.12 python3.11)
SUITABLE = import sys, ensurepip; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))

.PHONY: demo test lint device-check

demo: out/demo.pte
	echo "What is the capital of France?" | $(BIN)/ane-llama chat -m $< --temperature 0 --n_steps 48

out/demo.pte: .venv/installed
	mkdir -p out
	$(BIN)/ane-llama export -c HuggingFaceTB/SmolLM2-135M-Instruct -n $@ --coreml-quantize c4w --calibration_tokens 4096

test: .venv/installed
	$(BIN)/python -m pytest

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
