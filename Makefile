PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
BENCH := $(BIN)/python -m tests.benchmarks

.PHONY: help setup tools test-tools demo lint format test test-all conformance conformance-all \
	executorch-suite bench bench-real bench-layers bench-ethos-u bench-npu bench-compile bench-memory \
	bench-cycles bench-streaming bench-portable bench-compile-files

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-18s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	mkdir -p $(VENV)/typecheck
	ln -sfn ../../simulators $(VENV)/typecheck/mcu_simulators
	touch $@

tools:
	@sh .ci/install-tools gcc libc6-dev gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm

test-tools: tools
	@sh .ci/install-tools g++ cmake clang qemu-system-misc gcc-riscv64-unknown-elf \
		gdb-multiarch llvm-19

setup: tools $(READY) ## Make .venv, and install the cross compiler and QEMU where that is possible

demo: setup ## Train, compile and run a digit classifier on an emulated Cortex-M55
	$(BIN)/mcu demo

lint: $(READY) ## ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY) ## Reformat the code
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

test: test-tools $(READY) ## The tests that CI runs
	$(BIN)/pytest -n auto --dist worksteal

test-all: test-tools $(READY) ## Those, and the long matrices
	$(BIN)/pytest -n auto --dist worksteal -m ''

conformance: setup ## Every conformance case, on one target of each instruction set
	$(BIN)/mcu conformance

conformance-all: setup ## Every conformance case, on every target
	$(BIN)/mcu conformance --all

executorch-suite: setup ## ExecuTorch's operator suite, through our Tester
	$(BENCH).executorch_suite

bench: setup ## MLPerf Tiny on Cortex-M, beside TFLite Micro with CMSIS-NN (FILES=folder of .tflite)
	$(BENCH).mlperf $(if $(FILES),--files "$(FILES)")

bench-cycles: setup ## Estimated cycles of MLPerf Tiny on each core (needs MCU_DATA)
	$(BENCH).cycles

bench-streaming: setup ## What streaming saves on keyword models (needs MCU_DATA)
	$(BENCH).streaming

bench-portable: setup ## The share of real models that runs as portable C (needs MCU_DATA)
	$(BENCH).portable_share

bench-real: setup ## Scores of pretrained models on real sound and pictures (needs MCU_DATA)
	$(BENCH).real

bench-layers: setup ## Everyday models against the real CMSIS-NN (needs MCU_CMSIS_NN)
	$(BENCH).layers

bench-ethos-u: setup ## Vela's estimates for MLPerf Tiny
	$(BENCH).ethos_u

bench-npu: setup ## The npu simulator's speed beside the TOSA reference model's
	$(BENCH).npu

bench-compile: setup ## Compile time and memory
	$(BENCH).compile_time

bench-compile-files: setup ## Compile time of MLPerf Tiny's integer files (FILES=folder of .tflite)
	$(BENCH).compile_files $(if $(FILES),--files "$(FILES)")

bench-memory: setup ## Memory of run, compare and evaluate as the data grows
	$(BENCH).data_memory
