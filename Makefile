# Needs only make and a system Python 3.10 or later. docs/building.md explains each target.

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
LISTEN ?=
FLAVOUR ?= cpu
# Recipes read it from the environment, so that the shell takes any path as one word.
export MODEL

BOOTSTRAP := .bootstrap/ready
BUILD := PYTHONPATH=build .bootstrap/bin/python -m baton_build
BIN := .venv/bin

.PHONY: help run test env tools lint proto lock package sabotage acceptance bench soak

help:
	@sed -n 's/^\([a-z]*\):.*## /make \1\t/p' Makefile | expand -t 18

run: $(BOOTSTRAP) ## Serve a model (MODEL: a path, a stored name or a hub repository; LISTEN: HOST:PORT)
	@$(BUILD) run --listen="$(LISTEN)" -- "$$MODEL"

test: env ## Run the tests
	$(BIN)/python -m pytest --numprocesses=3 --dist=loadfile

env: $(BOOTSTRAP) ## Set up .venv, with both backends and the development tools
	@$(BUILD) env

tools: $(BOOTSTRAP)
	@$(BUILD) env --without-fast-backend

lint: env ## Check style, types and import boundaries
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: tools ## Regenerate the contract's modules from worker.proto
	PATH="$$PWD/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc --proto_path=worker \
		--python_out=worker --grpc_python_out=worker --mypy_out=worker --mypy_grpc_out=worker \
		worker/baton_contract/worker.proto

lock: $(BOOTSTRAP) ## Resolve recipe.yaml afresh into runtime/locks
	@$(BUILD) lock

package: $(BOOTSTRAP) ## Build the package into dist/, if it passes the gates
	@$(BUILD) package $(FLAVOUR)

sabotage: env ## Show that a broken tree gives no package
	$(BIN)/python -m pytest -v tests/acceptance/test_sabotage.py

acceptance: env ## Serve a real model from the package in dist/, on a bare host and across a cluster
	$(BIN)/python -m pytest -v tests/acceptance/test_bare_host.py tests/acceptance/test_cluster.py

bench: env ## Measure Baton beside its peers
	$(BIN)/python -m tests.benchmarks

soak: env ## Load three hosts behind NAT for ten minutes (as root; it makes network namespaces)
	$(BIN)/python -m tests.soak

$(BOOTSTRAP): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("Baton needs Python 3.10 or later to set up. Name one: make PYTHON=...")'
	@test -x .bootstrap/bin/python -a -x .bootstrap/bin/pip || $(PYTHON) -m venv --clear .bootstrap
	@.bootstrap/bin/python -m pip install -qq 'pip>=25.1'
	@.bootstrap/bin/python -m pip install -qq --group bootstrap
	@touch $@
