PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
# Installing compiles the kernels, so it is redone when they change.
INSTALL_INPUTS := pyproject.toml constraints.txt scripts/build_kernels.py \
	$(wildcard model_svc/tokenloom_model/backends/cpu/src/*)
# Whole files go to each process, in the order that `run_first` in pyproject.toml gives.
BY_FILE := $(BIN)/pytest --dist loadfile --no-loadscope-reorder
AGENTS := .tools/agents
LM_EVAL := .tools/lm-eval/bin/lm_eval
PEERS := .tools/bench
PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: run check test test-triton gpu-check chaos lm-eval test-agents lint bench bench-large bench-hybrid bench-faults format stubs kernels redis valkey espeak examples clean
.PHONY: images test-images test-cluster chart-tools llama-cpp
.PHONY: test-avx512 test-arm test-sanitizers arm-tools

run: .venv/installed
	@$(BIN)/tokenloom generate --echo --max-new-tokens 32 \
		"Music has been very soothing" \
		"I would like to walk with my cat" \
		"The purpose of this workshop is to check whether we can"

check: lint
	$(BY_FILE) --numprocesses 2 -m "not integration and not triton" $(ARGS)

# Many tests wait on other processes, so more run at once than there are cores to spare.
test: lint redis valkey espeak examples chart-tools llama-cpp
	$(BY_FILE) --numprocesses 3 $(ARGS)

chaos: .venv/installed-dev redis llama-cpp
	$(BIN)/python -m tests.faults.chaos $(ARGS)

lm-eval: .venv/installed-dev $(LM_EVAL)
	$(BIN)/python -m tests.evaluation.compare $(LM_EVAL) $(ARGS)

# Downloads SmolLM3-3B, which is 6 GB.
test-agents: .venv/installed-dev $(AGENTS)/installed
	$(BIN)/pytest --capture=no tests/agents/check_frameworks.py $(ARGS)

# The part of `make test` that checks the CUDA back end. It needs no GPU.
test-triton: .venv/installed-dev
	$(BIN)/pytest -m triton $(ARGS)

# Builds of the kernels for processors that are not here, and under the sanitizers.
test-avx512 test-arm test-sanitizers: test-%: .venv/installed-dev
	$(BIN)/pytest tests/kernels/check_builds.py -k $* $(ARGS)

test-arm: arm-tools

arm-tools:
	@APT_PACKAGE=g++-aarch64-linux-gnu scripts/install_program.sh aarch64-linux-gnu-g++
	@APT_PACKAGE=qemu-user scripts/install_program.sh qemu-aarch64

# Installs nothing: it runs the checkout on the packages that $(PYTHON) has.
gpu-check: SOURCES := $(CURDIR):$(CURDIR)/gateway:$(CURDIR)/tokenizer_svc:$(CURDIR)/model_svc
gpu-check:
	PYTHONPATH="$(SOURCES)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -u -m benchmarks.gpu $(ARGS)

# Needs Docker. PUSH=1 also pushes them.
images: IMAGE ?= tokenloom
images: TAG ?= $(shell sed -n 's/^appVersion: //p' deploy/helm/tokenloom/Chart.yaml)
images: TARGETS ?= gateway tokenizer worker-cpu worker-cuda
images:
	for target in $(TARGETS); do \
		docker build --file deploy/Dockerfile --target $$target \
			--tag $(IMAGE)-$$target:$(TAG) $(if $(PUSH),--push) . || exit 1; \
	done

test-images: .venv/installed-dev redis
	$(BIN)/pytest tests/deploy/check_images.py $(ARGS)

test-cluster: .venv/installed-dev chart-tools .tools/cluster
	PATH="$(CURDIR)/.tools/cluster/bin:$$PATH" $(BIN)/pytest tests/deploy/check_cluster.py $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/buf lint
	$(BIN)/python scripts/generate_stubs.py --check

bench: .venv/installed-dev $(PEERS)/installed redis espeak llama-cpp
	$(BIN)/python -m benchmarks $(ARGS)

bench-large: .venv/installed $(PEERS)/installed redis llama-cpp
	$(BIN)/python -m benchmarks --only large $(ARGS)

# Makes a model of 7 GB, which takes 45 GB of disk meanwhile.
bench-hybrid: .venv/installed $(PEERS)/installed redis llama-cpp
	$(BIN)/python -m benchmarks --only hybrid $(ARGS)

bench-faults: .venv/installed-dev redis
	$(BIN)/python -m benchmarks.resilience $(ARGS)

format: .venv/installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

stubs: .venv/installed-dev
	$(BIN)/python scripts/generate_stubs.py

kernels: .venv/installed-dev
	$(BIN)/python scripts/build_kernels.py

redis:
	@scripts/install_program.sh redis-server redis

valkey:
	@scripts/install_program.sh valkey-server valkey

espeak:
	@scripts/install_program.sh espeak-ng

examples: examples/node/node_modules
	@scripts/install_program.sh grpcurl

chart-tools:
	@scripts/install_program.sh helm helm kubernetes-helm
	@scripts/install_promtool.sh

llama-cpp: | $(BIN)/pip
	@scripts/install_llama_cpp.sh $(BIN)/python

.tools/cluster:
	micromamba create -y -q -p $(CURDIR)/$@ -c conda-forge \
		kubernetes-server kubernetes-client etcd docker-compose

clean:
	rm -rf examples/node/node_modules
	rm -rf .venv .tools dist model_svc/tokenloom_model/backends/cpu/*.so

examples/node/node_modules: examples/node/package-lock.json
	@scripts/install_program.sh npm node nodejs
	@scripts/install_program.sh node node nodejs
	cd examples/node && npm ci --ignore-scripts --no-audit --no-fund
	@touch $@

# An environment of its own, which borrows torch and the rest from .venv and changes nothing there.
$(LM_EVAL): | .venv/installed-dev
	$(BIN)/python -m venv .tools/lm-eval
	$(BIN)/python $(PACKAGES) > "$$($(@D)/python $(PACKAGES))/project.pth"
	$(@D)/pip install --quiet --constraint constraints.txt "lm-eval[api,hf]==0.4.13"

$(AGENTS)/installed: tests/agents/requirements.txt | $(BIN)/pip
	$(BIN)/python -m venv $(AGENTS)
	$(AGENTS)/bin/pip install --quiet --requirement $<
	@touch $@

# The benchmark's peers borrow likewise. llama.cpp is compiled for this machine, so it is not cached.
$(PEERS)/installed: benchmarks/peers/requirements.txt benchmarks/peers/converter-requirements.txt \
		| .venv/installed
	@echo "Installing the peers into $(PEERS); compiling llama.cpp takes about ten minutes" >&2
	$(BIN)/python -m venv $(PEERS)
	$(BIN)/python $(PACKAGES) > "$$($(PEERS)/bin/python $(PACKAGES))/project.pth"
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF \
		-DCMAKE_PROJECT_INCLUDE='$(CURDIR)/benchmarks/peers/llama.cmake'" \
		nice $(PEERS)/bin/pip install --quiet --no-deps --no-cache-dir \
		--no-binary llama-cpp-python --requirement $<
	rm -rf $(PEERS)/converter
	$(PEERS)/bin/pip install --quiet --no-deps --target $(PEERS)/converter \
		--requirement $(word 2,$^)
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(INSTALL_INPUTS) | $(BIN)/pip
	@echo "Installing into .venv; the first time takes a few minutes" >&2
	@$(INSTALL) . >&2
	@touch $@

.venv/installed-%: $(INSTALL_INPUTS) | $(BIN)/pip
	$(INSTALL) ".[$*]"
	@touch $@ .venv/installed
