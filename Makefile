MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
PROTOC_ENV := .venv/protoc
DEPLOY_TOOLS := .venv/deploy-tools
PROTOS := $(wildcard protos/trunkline_protos/*/*.proto)
HAS_NVIDIA_DRIVER := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
GPU_PYTHON ?= $(if $(wildcard .venv/.cuda-installed),$(BIN)/python,$(PYTHON))
TEST_TOOLS := .venv/.dev-installed .venv/tritonclient/.installed .venv/agents/.installed .venv/packers/.installed \
	.venv/rag/.installed
WITH_DEPLOY_TOOLS = PATH="$(CURDIR)/$(DEPLOY_TOOLS)/bin:$(CURDIR)/$(BIN):$$PATH"

.PHONY: run install test lint stubs stubs-check e2e-check package-check kernel-check gpu-check deploy-check compat-check \
	compat-record coding-agents-check loadtest chaos \
	setup-fast setup-models setup-e2e setup-kernels setup-deploy setup-package setup-compat

run: install
	exec $(BIN)/trunkline serve $(MODEL) $(ARGS)

install: .venv/.installed $(if $(HAS_NVIDIA_DRIVER),.venv/.cuda-installed)

# ARGS="--stage fast" runs one stage's files. tests/stages.py chooses them, and the order in which files start.
test: $(TEST_TOOLS)
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/.dev-installed stubs-check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint

# Starts fleets and ranks as real processes, and kills, freezes and drains them. Files named check_* are too slow for
# `make test`, or need other tools.
e2e-check: setup-e2e
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder tests/e2e/check_*.py $(ARGS)

# Installs a wheel, and the committed tree by its git URL, and serves the model from each.
package-check: setup-package
	$(BIN)/pytest tests/package/check_installs.py $(ARGS)

# Compiles the CUDA kernels, executes their PTX on the CPU, and rehearses gpu-check. It needs no GPU.
# It also runs the CPU kernels with AVX2 tiles on a host that has AVX-512.
kernel-check: .venv/.cuda-check-installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadgroup tests/kernels/check_*.py tests/gpu/check_*.py $(ARGS)

# Checks and times the kernels on a GPU. It installs nothing, so that it also runs without a network.
gpu-check:
	PYTHONPATH=cli:kernels:loadtest:protos:router:worker $(GPU_PYTHON) -m trunkline_loadtest.gpu $(ARGS)

# Runs the chart, the dashboard, the alerts, the load tests and the examples against real programs, all on loopback.
deploy-check: setup-deploy
	$(WITH_DEPLOY_TOOLS) $(BIN)/pytest tests/deploy/check_*.py $(ARGS)

# Holds the tree to each release under tests/compat/releases, and runs their routers and workers together.
compat-check: setup-compat
	$(WITH_DEPLOY_TOOLS) $(BIN)/pytest tests/compat/check_*.py $(ARGS)

# Records another release for compat-check, as in ARGS="0.2.0 COMMIT".
compat-record: setup-compat
	$(WITH_DEPLOY_TOOLS) $(BIN)/python -m tests.compat.record $(ARGS)

# Runs Codex and Claude Code against a scripted model, in a network namespace that has only loopback. They take 740 MB,
# so .ci/run leaves this out.
coding-agents-check: .venv/.dev-installed .venv/coding-agents/.installed
	unshare --map-root-user --net sh -c 'ip link set lo up && $(BIN)/pytest -s tests/router/api/check_coding_agents.py'

# Loads a server that is already running, with ghz or k6 from PATH. ARGS=--help lists the options.
loadtest: .venv/.installed
	PATH="$$PATH:$(CURDIR)/$(DEPLOY_TOOLS)/bin" $(BIN)/python -m trunkline_loadtest.scenarios $(ARGS)

# Kills, freezes and drains a fleet of its own for ten minutes, and compares every answer. It then does the same with each
# variant and with a hybrid model. ARGS=--help lists the options.
chaos: .venv/.installed
	$(BIN)/trunkline bench chaos --model $(MODEL) $(ARGS)
	$(BIN)/trunkline bench chaos --model $(MODEL) --variant lora $(ARGS)
	$(BIN)/trunkline bench chaos --model $(MODEL) --variant on-demand $(ARGS)
	$(BIN)/trunkline bench chaos --model $(MODEL) --variant offloading $(ARGS)
	$(BIN)/trunkline bench chaos --model $(MODEL) --variant images $(ARGS)
	exec $(BIN)/trunkline bench chaos --model $(MODEL) --random-hybrid $(ARGS)

generate = PATH="$(CURDIR)/$(PROTOC_ENV)/bin:$$PATH" python -m grpc_tools.protoc -Iprotos \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) $(PROTOS)

stubs: $(PROTOC_ENV)/.installed
	$(call generate,protos)

stubs-check: $(PROTOC_ENV)/.installed
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && $(call generate,$$fresh) && \
	diff -r -x '*.proto' -x '__*' "$$fresh/trunkline_protos/v1" protos/trunkline_protos/v1 && \
	diff -r -x '*.proto' -x '__*' "$$fresh/trunkline_protos/kserve" protos/trunkline_protos/kserve || \
	{ echo "The stubs are stale: run 'make stubs'."; exit 1; }

# What each stage of .ci/run installs. It does so first, so that stages that overlap never install at once.
setup-fast: $(TEST_TOOLS) $(PROTOC_ENV)/.installed
setup-models: $(TEST_TOOLS)
setup-e2e: $(TEST_TOOLS) .venv/kserve/.installed .venv/perf-analyzer/.installed
setup-kernels: $(TEST_TOOLS) .venv/.cuda-check-installed
setup-deploy: .venv/.dev-installed $(DEPLOY_TOOLS)/.installed examples/node/node_modules/.package-lock.json
setup-package: .venv/.dev-installed
setup-compat: .venv/.cuda-check-installed $(DEPLOY_TOOLS)/.installed

.venv/.created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON.")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	@touch $@

.venv/.installed: .venv/.created pyproject.toml constraints.txt
	$(BIN)/pip install -c constraints.txt -e '.[oneshot]'
	@touch $@

.venv/.dev-installed: .venv/.installed
	$(BIN)/pip install --quiet -c constraints.txt --group dev
	@touch $@

.venv/.cuda-installed: .venv/.installed
	$(BIN)/pip install -c constraints.txt -e '.[cuda]'
	@touch $@

.venv/.cuda-check-installed: .venv/.dev-installed
	$(BIN)/pip install --quiet -c constraints.txt --group cuda-check
	@touch $@

$(PROTOC_ENV)/.installed: .venv/.created pyproject.toml
	$(PYTHON) -m venv $(PROTOC_ENV)
	$(BIN)/pip --python $(PROTOC_ENV)/bin/python install --quiet --group protoc
	@touch $@

# Clients that each have an environment of their own, named after their dependency group.
.venv/tritonclient/.installed .venv/kserve/.installed .venv/agents/.installed: .venv/%/.installed: .venv/.created pyproject.toml
	$(PYTHON) -m venv --without-pip .venv/$*
	$(BIN)/pip --python .venv/$*/bin/python install --quiet --group $*
	@touch $@

.venv/perf-analyzer/.installed: .venv/.created pyproject.toml tests/e2e/install-perf-analyzer.sh
	rm -rf $(@D)
	tests/e2e/install-perf-analyzer.sh $(@D) $(BIN)/pip
	@touch $@

# Its test imports a small part of these packages, so they are not compiled.
.venv/rag/.installed: .venv/.created pyproject.toml
	$(PYTHON) -m venv --without-pip .venv/rag
	$(BIN)/pip --python .venv/rag/bin/python install --quiet --no-compile --group rag
	@touch $@

.venv/coding-agents/.installed: .venv/.created pyproject.toml
	$(BIN)/pip install --quiet --upgrade --no-deps --only-binary :all: --target .venv/coding-agents --group coding-agents
	@touch $@

.venv/packers/.installed: .venv/.created pyproject.toml
	$(BIN)/pip install --quiet --upgrade --no-deps --only-binary :all: --target .venv/packers --group packers
	@touch $@

$(DEPLOY_TOOLS)/.installed: tests/deploy/install-tools.sh | .venv/.created
	rm -rf $(DEPLOY_TOOLS)
	tests/deploy/install-tools.sh $(DEPLOY_TOOLS)
	@touch $@

examples/node/node_modules/.package-lock.json: examples/node/package-lock.json
	cd examples/node && npm ci --ignore-scripts --no-audit --no-fund --no-update-notifier
