# Every target sets up $(VENV) first. To choose versions: make test PYTHON=python3.12 TORCH=torch==2.11.0
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
TRITON ?= triton==3.6.0
# That of the newest PyTorch. Once `make newest-triton` has fetched it, the tests compile Gluon with it too.
NEWEST_TRITON ?= triton==3.9.0
# Passed on to the command, as in: make bench ARGS="causal --length 4096"
ARGS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check
READY := $(VENV)/.ready

.PHONY: help setup demo test test-all test-gpu emulate fuzz mutations lint bench newest-triton hopper-changed hopper-record

help:
	@echo "make demo       train a small GPT with eager and with fused attention"
	@echo "make test       run the tests"
	@echo "make test-all   run them with their slow cases too"
	@echo "make test-gpu   run the tests that need a CUDA device"
	@echo "make emulate    run the compiled GPU kernels on the CPU, for hours (fewer: ARGS='-k pipelines')"
	@echo "make fuzz       check random regions for long (options: ARGS=--help)"
	@echo "make mutations  break the compiler's rules one by one, and see the tests fail"
	@echo "make lint       run ruff and mypy"
	@echo "make bench      race softfuse against its rivals (options: ARGS=--help)"
	@echo "make hopper-changed  list the Gluon kernels that differ from those that last passed on a card"
	@echo "make hopper-record   check them on a card, and record them"
	@echo "make setup      install into $(VENV) again; the other targets do so when needed"

demo: $(READY)
	$(BIN)/python examples/demo.py $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest -m 'not thorough' -n auto --dist worksteal $(ARGS)

test-all: $(READY)
	$(BIN)/python -m pytest -n auto --dist worksteal $(ARGS)

test-gpu: $(READY)
	$(BIN)/python -m pytest -m gpu -n auto --maxprocesses 16 --dist worksteal $(ARGS)

emulate: $(READY)
	$(BIN)/python -m pytest -n auto --dist worksteal tests/emulator_checks.py $(ARGS)

fuzz: $(READY)
	cd tests && $(abspath $(BIN))/python -m fuzzing.check $(or $(ARGS),ir tiles gpu-tiles cut-tiles cpp gluon)

mutations: $(READY)
	$(BIN)/python tests/mutations.py $(ARGS)

lint: $(READY)
	$(BIN)/python -m ruff check .
	$(BIN)/python -m mypy

bench: $(READY)
	$(BIN)/python benchmarks/run.py $(ARGS)

hopper-changed hopper-record: $(READY)
	$(BIN)/python tests/hopper_record.py $(subst hopper-,,$@)

newest-triton: $(READY)
	@test -d $(VENV)/newest-triton/$(subst ==,-,$(NEWEST_TRITON)).dist-info || { \
		rm -rf $(VENV)/newest-triton; $(INSTALL) -q --no-deps --no-compile --target $(VENV)/newest-triton '$(NEWEST_TRITON)'; }

setup:
	@rm -f $(READY)
	@$(MAKE) --no-print-directory $(READY)

# CUDA builds of torch bring the one Triton that they work with, so $(TRITON) is only for builds that bring none.
$(READY): pyproject.toml | $(BIN)/pip
	$(INSTALL) '$(TORCH)'
	@if [ "$$(uname -s)" = Linux ] && ! $(BIN)/python -m pip show triton >/dev/null 2>&1; then $(INSTALL) '$(TRITON)'; fi
	$(INSTALL) -e '.[dev]'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "softfuse needs Python 3.11 or newer, but $(PYTHON) is $$($(PYTHON) --version 2>&1 | grep '^Python' || echo missing)." >&2; \
		echo "Name another, as in: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
