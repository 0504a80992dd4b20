PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
# Installing compiles the kernels, so it is redone when they change.
INSTALL_INPUTS := pyproject.toml constraints.txt scripts/build_kernels.py \
	$(wildcard model_svc/tokenloom_model/kernels/cpu/src/*)

export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: run test lint bench format stubs kernels redis espeak clean

run: .venv/installed
	@$(BIN)/tokenloom generate --echo --max-new-tokens 32 \
		"Music has been very soothing" \
		"I would like to walk with my cat" \
		"The purpose of this workshop is to check whether we can"

test: lint redis espeak
	$(BIN)/pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/buf lint
	$(BIN)/python scripts/generate_stubs.py --check

bench: .venv/installed-bench redis espeak
	$(BIN)/python -m benchmarks $(ARGS)

format: .venv/installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

stubs: .venv/installed-dev
	$(BIN)/python scripts/generate_stubs.py

kernels: .venv/installed-dev
	$(BIN)/python scripts/build_kernels.py

redis:
	@scripts/install_program.sh redis-server redis

espeak:
	@scripts/install_program.sh espeak-ng

clean:
	rm -rf .venv .tools dist model_svc/tokenloom_model/kernels/cpu/*.so

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(INSTALL_INPUTS) | $(BIN)/pip
	@echo "Installing into .venv; the first time takes a few minutes" >&2
	@$(INSTALL) . >&2
	@touch $@

.venv/installed-%: $(INSTALL_INPUTS) | $(BIN)/pip
	$(INSTALL) ".[$*]"
	@touch $@ .venv/installed
