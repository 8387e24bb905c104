PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS := autocast,rtx,webgpu,cluster,dev
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
CORE := $(VENV)/.core
ZOO := $(VENV)/.zoo
GPU := $(VENV)/.gpu
BINDINGS := $(VENV)/bindings
RAPIDOCR := $(VENV)/rapidocr
LAVAPIPE := $(abspath $(VENV))/lavapipe
CONDA ?= $(firstword $(shell command -v micromamba; command -v mamba; command -v conda; true) micromamba)
# Empty until `make webgpu` has run, and then Vulkan's only driver.
DRIVER := $(wildcard $(LAVAPIPE)/share/vulkan/icd.d/lvp_icd*.json)
ifneq ($(DRIVER),)
export VK_DRIVER_FILES ?= $(DRIVER)
endif

# Paths reach the shell through the environment, so that neither it nor make reads them as code.
override MODEL := $(value MODEL)
override CALIB := $(value CALIB)
override OUT := $(value OUT)
export MODEL CALIB OUT

.PHONY: help install demo run test test-gpu test-install bindings webgpu conformance lint models bench bench-gpu nightly

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-12s %s\n", $$1, $$2}' Makefile

install: $(CORE) ## Install the tested versions into .venv (every target does this itself)

demo: $(ZOO) ## Export T5-small's encoder, convert it, and build it in TensorRT
	$(BIN)/python -m models t5-small
	$(BIN)/castguard run build/models/t5-small/model.onnx \
		--calib build/models/t5-small/calib.npz --validation build/models/t5-small/test.npz \
		-o build/demo $(ARGS)

run: $(CORE) ## Convert a model: MODEL=model.onnx CALIB=calib.npz [OUT=folder] [ARGS="--precision bf16"]
	@test -n "$$MODEL" || { echo 'Name a model: make run MODEL=model.onnx CALIB=calib.npz' >&2; exit 2; }
	@$(BIN)/castguard run "$$MODEL" $${CALIB:+--calib "$$CALIB"} $${OUT:+-o "$$OUT"} $(ARGS)

test: $(CORE) ## Run the tests
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 $(ARGS)

test-gpu: $(GPU) ## Add TensorRT and CUDA's libraries, and run the tests that need an NVIDIA GPU
	$(BIN)/castguard doctor
	$(BIN)/python -m pytest -m gpu --must-run $(ARGS)

bindings: $(BINDINGS) ## Let the tests check TensorRT's names against the bindings of 10.12 and 11

test-install: ## Install HEAD outside the checkout, at the oldest and the newest versions: [NEWEST_PYTHON=...]
	PYTHON=$(PYTHON) .ci/installs

webgpu: $(CORE) ## Give WebGPU a software adapter, for real FP16 kernels without a GPU (needs libvulkan1)
	@command -v $(CONDA) >/dev/null || { echo 'Install micromamba or conda: lavapipe comes from conda-forge.' >&2; exit 2; }
	test -n "$(DRIVER)" || $(CONDA) create --yes --quiet --prefix $(LAVAPIPE) --override-channels --channel conda-forge 'mesa-lavapipe=26.2'

conformance: $(CORE) ## Convert ONNX's own operator tests: [ARGS="--converter builtin 'test_conv*'"]
	$(BIN)/python -m benchmarks.conformance $(ARGS)

lint: $(CORE) ## Run ruff, mypy (for Windows too) and the import linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 castguard passes
	$(BIN)/lint-imports --no-cache

models: $(ZOO) ## Fetch or export the zoo into build/models: [NAMES="minilm resnet-50"]
	$(BIN)/python -m models $(NAMES)

bench: models $(RAPIDOCR) ## Measure the headline figures, or other sections, into the docs: [NAMES=...] [ARGS="scale --again"]
	PYTHONPATH=$(RAPIDOCR) $(BIN)/python -m benchmarks $(ARGS) $(if $(NAMES),--models $(NAMES))

bench-gpu: $(GPU) ## After `make models`: real engines beside the simulator and the speed estimate
	$(BIN)/python -m benchmarks.hardware $(NAMES) $(ARGS)

nightly: models ## Convert the zoo and compare it with its history: [NAMES=...] [ARGS="--jobs 2"]
	$(BIN)/castguard nightly nightly.toml $(addprefix --only ,$(NAMES)) $(ARGS)

$(CORE): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("castguard needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[$(EXTRAS)]'
	@touch $@

$(GPU): $(CORE)
	@nvidia-smi -L >/dev/null 2>&1 || { echo 'nvidia-smi finds no GPU, so this cannot run.' >&2; exit 2; }
	$(INSTALL) --editable '.[$(EXTRAS),tensorrt,cuda]'
	@touch $@

$(BINDINGS): | $(CORE)
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $@.new/10 tensorrt-cu12-bindings==10.12.0.36
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $@.new/11 tensorrt-cu12-bindings==11.4.0.106
	mv $@.new $@

# Without its dependencies, which would replace onnxruntime-gpu.
$(RAPIDOCR): | $(CORE)
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $@.new rapidocr-onnxruntime==1.4.4 \
		opencv-python-headless==5.1.0.95 pyclipper==1.4.0 shapely==2.2.0 six==1.17.0
	mv $@.new $@

$(ZOO): $(CORE)
	$(INSTALL) --editable '.[$(EXTRAS),zoo]'
	@touch $@
