PYTHON ?= python3
BIN := .venv/bin
VERSIONS := images/staticfire_images/versions.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

XLA_VENV ?= .venv/xla
LLAMA_CPP := $(CURDIR)/.venv/llama.cpp
TRANSFORMERS_4 := .venv/transformers4

.PHONY: run setup llama-cpp lint test test-all test-cuda test-xla bench gpu-check

run: setup
	$(BIN)/python local_runner.py train_diffusion --device cpu

setup: .venv/.installed

.venv/.installed: pyproject.toml $(VERSIONS)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Staticfire needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint $(VERSIONS) --editable '.[dev]'
	touch $@

# For Q4_K_M and the GGUF tests, which are skipped without llama.cpp.
llama-cpp: setup
	test -x $(LLAMA_CPP)/bin/llama-server || micromamba create --yes --quiet --prefix $(LLAMA_CPP) \
		--override-channels --channel conda-forge "$$(sed -n 's/^llama.cpp==\(.*\)/llama.cpp=\1=cpu*/p' $(VERSIONS))"

# Exports are tested against the release that many tools still have.
$(TRANSFORMERS_4)/transformers: | setup
	$(BIN)/python -m pip install --no-deps --target $(TRANSFORMERS_4) transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(PYTEST) -m 'not slow'

test-all: lint $(TRANSFORMERS_4)/transformers
	$(PYTEST) -m 'not gpu'
	$(MAKE) test-cuda

# On the simulated card, or on a real one if torch is built for CUDA.
test-cuda: setup
	SIMULATED_GPU=L4 $(PYTEST) -m gpu

# torch_xla needs an older torch, and so an environment of its own, of about 7 GB. CI does not run this.
test-xla: $(XLA_VENV)/.installed
	PJRT_DEVICE=CPU CPU_NUM_DEVICES=4 $(XLA_VENV)/bin/pytest tests/engine/test_xla.py

$(XLA_VENV)/.installed: pyproject.toml $(VERSIONS)
	test -x $(XLA_VENV)/bin/python || $(PYTHON) -m venv $(XLA_VENV)
	grep -v -e '^torch=' -e '^triton=' $(VERSIONS) > $(XLA_VENV)/versions.txt
	$(XLA_VENV)/bin/python -m pip install --constraint $(XLA_VENV)/versions.txt torch==2.9.0 torch_xla==2.9.0 \
		filelock filetype huggingface_hub jinja2 loky numpy psutil pydantic pytest rich safetensors tenacity tokenizers transformers xopen
	$(XLA_VENV)/bin/python -m pip install --no-deps --editable .
	touch $@

bench: setup
	$(BIN)/python -m benchmarks.speed

# It installs nothing, so that it works on a machine with its own torch and no network.
gpu-check:
	PYTHONPATH=training:kernels:images$${PYTHONPATH:+:$$PYTHONPATH} $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(PARTS)
