# make serve [MODEL=...] [ARGS=...]   set up .venv and serve a model
# make install                        only set up, with the tools for development
# make test | lint | loadtest | bench [ARGS=...]
# make test-models                    the tests on real weights of several GB
# make test-clients                   agent and RAG frameworks, TRL and lm-eval against a real server
# make test-agents                    the real Codex CLI, and other agents' requests, in a network of their own
# make test-compose                   the image and the real fleet, on a Docker engine
# make test-gguf LLAMA_CPP=DIR        those on files that llama.cpp writes: its source, with its programs on PATH
# make test-bits                      every family's bits on Arm, by Clang, with adapters and images; LongRoPE at 4,096; many updates
# make test-sanitized                 the kernels' tests under GCC's address and undefined-behaviour sanitizers
# make test-ranks                     more sizes and faults of tensor parallelism
# make test-triton                    every family and weight format under Triton's interpreter, and every card's compile
# make gpu-report | test-gpu | bench-gpu [PYTHON=...]   on a card, offline, with a Python that has torch and Triton

# The versions that torch has wheels for.
IS_SUPPORTED := import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c '$(IS_SUPPORTED)' 2>/dev/null && echo $$python && break; done)
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check --constraint constraints.txt
TORCH := $(shell grep '^torch==' constraints.txt)
BUILD_INPUTS := pyproject.toml constraints.txt $(shell find kernels/csrc -type f)

.PHONY: install serve test test-models test-clients test-agents test-compose test-gguf test-bits test-sanitized test-ranks test-triton lint loadtest bench gpu-report test-gpu bench-gpu

install: .venv/.dev

serve: .venv/.baton
	@exec $(BIN)/baton serve $(MODEL) $(ARGS)

# Some tests build the kernels again, with the cmake of .venv.
test test-bits: export PATH := $(PATH):$(abspath $(BIN))

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-models: .venv/.dev
	$(BIN)/pytest tests/real $(ARGS)

test-clients: .venv/.clients
	$(BIN)/pytest tests/clients $(ARGS)

# The user namespace lets the tests leave the network without root.
test-agents: .venv/.agents
	unshare --map-root-user $(BIN)/pytest tests/agents $(ARGS)

test-compose: .venv/.dev
	$(BIN)/pytest tests/compose $(ARGS)

test-gguf: .venv/.dev
	LLAMA_CPP=$(LLAMA_CPP) $(BIN)/pytest tests/llama_cpp $(ARGS)

test-bits: .venv/.dev
	$(BIN)/pytest -m bits $(ARGS)

test-sanitized: .venv/.dev
	$(BIN)/cmake -S kernels/csrc -B build/sanitized -DSKBUILD=ON -DPython_EXECUTABLE=$(abspath $(BIN)/python) \
		-Dnanobind_DIR=$$($(BIN)/python -m nanobind --cmake_dir) \
		-DCMAKE_CXX_FLAGS="-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
	$(BIN)/cmake --build build/sanitized --parallel 2
	LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
		$(BIN)/python -m pytest -p tests.kernels.sanitized --capture=sys tests/kernels --ignore tests/kernels/test_ahead.py \
		--ignore tests/kernels/triton $(ARGS)

test-ranks: .venv/.dev
	$(BIN)/pytest -m ranks $(ARGS)

test-triton: .venv/.dev build/oldest-triton
	$(BIN)/pytest -n 2 -m '' tests/kernels/triton tests/kernels/test_ahead.py tests/end_to_end/test_triton.py tests/benchmarks/test_gpu.py $(ARGS)
	PYTHONPATH=build/oldest-triton $(BIN)/pytest -m '' tests/kernels/test_ahead.py -k 'sm_90 or bound'

build/oldest-triton: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --no-deps --upgrade --target $@ triton==$(shell sed -n 's/.*"triton>=\([0-9.]*\),.*/\1/p' $<)
	@touch $@

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

loadtest: .venv/.dev
	$(BIN)/python -m benchmarks.loadtest $(if $(MODEL),--model $(MODEL)) $(ARGS)

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(if $(MODEL),--model $(MODEL)) $(ARGS)

# These install nothing, and import from the source folders.
SOURCES := $(abspath . engine kernels wire config $(wildcard services/*))
gpu-report test-gpu bench-gpu: export PYTHONPATH := $(subst $() ,:,$(strip $(SOURCES) $(PYTHONPATH)))

gpu-report:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

test-gpu:
	$(PYTHON) -m pytest -m '' --confcutdir tests/kernels/triton tests/kernels/triton $(ARGS)

bench-gpu:
	$(PYTHON) -m benchmarks.gpu rates dense int4 experts hybrid int8_kv adapters embedder tower http products attention layers

$(BIN)/pip:
	@$(or $(PYTHON),false) -c '$(IS_SUPPORTED)' \
		|| { echo "Baton needs Python 3.11 to 3.14, which torch has wheels for. Name one: make PYTHON=..." >&2; exit 1; }
	@test "$$(uname -s) $$(uname -m)" != "Darwin x86_64" \
		|| { echo "torch has no wheels for Intel Macs or Rosetta. There, use: docker compose up" >&2; exit 1; }
	$(PYTHON) -m venv .venv

# On Linux the usual torch brings gigabytes of CUDA. Take the CPU build from pip's own sources or from
# TORCH_INDEX. If neither has it, the next step installs the usual one, which works too.
.venv/.torch: constraints.txt | $(BIN)/pip
ifeq ($(shell uname -s),Linux)
	$(PIP) --no-deps $(TORCH)+cpu 2>/dev/null \
		|| $(PIP) --no-deps --retries 1 --index-url $(TORCH_INDEX) $(TORCH)+cpu \
		|| echo "Found no CPU build of torch, so the usual one follows."
endif
	@touch $@

# With the build tools in .venv, and not in a new temporary folder each time, CMake compiles only what changed.
.venv/.tools: constraints.txt | $(BIN)/pip
	$(PIP) scikit-build-core nanobind cmake ninja
	@touch $@

.venv/.baton: .venv/.torch .venv/.tools $(BUILD_INPUTS)
	$(PIP) --no-build-isolation --editable .
	@touch $@

.venv/.dev: .venv/.torch .venv/.tools $(BUILD_INPUTS)
	$(PIP) --no-build-isolation --editable '.[dev]'
	@touch .venv/.baton $@

.venv/.agents: .venv/.dev
	$(PIP) --no-build-isolation --editable '.[dev,agents]'
	@touch $@

.venv/.clients: .venv/.dev
	$(PIP) --no-build-isolation --editable '.[dev,clients]'
	@touch $@
