PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
HAS_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
EXTRAS := autocast,rtx,webgpu,cluster,dev$(if $(HAS_GPU),$(shell echo ,)tensorrt)
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
CORE := $(VENV)/.core
ZOO := $(VENV)/.zoo

# Paths reach the shell through the environment, so that neither it nor make reads them as code.
override MODEL := $(value MODEL)
override CALIB := $(value CALIB)
override OUT := $(value OUT)
export MODEL CALIB OUT

.PHONY: help install demo run test lint models bench nightly

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / {printf "  make %-8s %s\n", $$1, $$2}' Makefile

install: $(CORE) ## Install the tested versions into .venv (every target does this itself)

demo: $(ZOO) ## Export T5-small's encoder, convert it, and build it in TensorRT
	$(BIN)/python -m models t5-small
	$(BIN)/castguard run build/models/t5-small/model.onnx \
		--calib build/models/t5-small/calib.npz --validation build/models/t5-small/test.npz \
		-o build/demo

run: $(CORE) ## Convert a model: MODEL=model.onnx [CALIB=calib.npz] [OUT=folder] [ARGS="--precision bf16"]
	@test -n "$$MODEL" || { echo 'Name a model: make run MODEL=model.onnx CALIB=calib.npz' >&2; exit 2; }
	@$(BIN)/castguard run "$$MODEL" $${CALIB:+--calib "$$CALIB"} $${OUT:+-o "$$OUT"} $(ARGS)

test: $(CORE) ## Run the tests
	$(BIN)/python -m pytest $(ARGS)

lint: $(CORE) ## Run ruff and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

models: $(ZOO) ## Fetch or export the zoo into build/models: [NAMES="minilm resnet-50"]
	$(BIN)/python -m models $(NAMES)

bench: models ## Compare castguard with other converters on the zoo: [NAMES=...]
	$(BIN)/python -m benchmarks.zoo $(NAMES) $(ARGS)
	$(BIN)/python -m benchmarks.table
	$(BIN)/python -m benchmarks.scale

nightly: models ## Convert the zoo and compare it with its history: [NAMES=...] [ARGS="--jobs 2"]
	$(BIN)/castguard nightly nightly.toml $(addprefix --only ,$(NAMES)) $(ARGS)

$(CORE): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("castguard needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[$(EXTRAS)]'
	@touch $@

$(ZOO): $(CORE)
	$(INSTALL) --editable '.[$(EXTRAS),zoo]'
	@touch $@
