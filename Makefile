MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
PROTOC_ENV := .venv/protoc
PROTOS := $(wildcard protos/trunkline_protos/v1/*.proto)

.PHONY: run install test lint stubs stubs-check package-check

run: install
	exec $(BIN)/trunkline serve $(MODEL) $(ARGS)

install: .venv/.installed

test: .venv/.dev-installed
	$(BIN)/pytest $(ARGS)

lint: .venv/.dev-installed stubs-check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint

# Installs a wheel, and the committed tree by its git URL, and serves the model from each.
package-check: .venv/.dev-installed
	$(BIN)/pytest tests/package/check_installs.py

generate = PATH="$(CURDIR)/$(PROTOC_ENV)/bin:$$PATH" python -m grpc_tools.protoc -Iprotos \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) $(PROTOS)

stubs: $(PROTOC_ENV)/.installed
	$(call generate,protos)

stubs-check: $(PROTOC_ENV)/.installed
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && $(call generate,$$fresh) && \
	diff -r -x '*.proto' -x '__*' "$$fresh/trunkline_protos/v1" protos/trunkline_protos/v1 || \
	{ echo "The stubs are stale: run 'make stubs'."; exit 1; }

.venv/.created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON.")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	@touch $@

.venv/.installed: .venv/.created pyproject.toml constraints.txt
	$(BIN)/pip install -c constraints.txt -e .
	@touch $@

.venv/.dev-installed: .venv/.installed
	$(BIN)/pip install --quiet -c constraints.txt --group dev
	@touch $@

$(PROTOC_ENV)/.installed: .venv/.created pyproject.toml
	$(PYTHON) -m venv $(PROTOC_ENV)
	$(BIN)/pip --python $(PROTOC_ENV)/bin/python install --quiet --group protoc
	@touch $@
