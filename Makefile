# Needs only make and a system Python 3.10 or later. docs/building.md explains each target.

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
LISTEN ?=
FLAVOUR ?= cpu
CARD_ARCHITECTURES ?=
SIGNING_KEY ?=
# Recipes read these from the environment, so that the shell takes each as one word.
export MODEL CARD_ARCHITECTURES SIGNING_KEY

BOOTSTRAP := .bootstrap/ready
BUILD := PYTHONPATH=build .bootstrap/bin/python -m baton_build
BIN := .venv/bin
# The acceptance tests that have a target of their own.
SABOTAGE := tests/acceptance/test_sabotage.py
REPRODUCIBLE := tests/acceptance/test_reproducible.py
WHEEL := tests/acceptance/test_pip.py
WALK := tests/acceptance/test_walk.py
SIZE := tests/acceptance/test_size.py

.PHONY: help run test env tools lint proto lock package acceptance walk size sabotage reproducible wheel clients bench soak

help:
	@sed -n 's/^\([a-z]*\):.*## /make \1\t/p' Makefile | expand -t 20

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

lock: $(BOOTSTRAP) ## Resolve recipe.yaml afresh into runtime/locks (KEEP=1: move no version that is locked)
	@$(BUILD) lock $(if $(KEEP),--keep-versions)

package: $(BOOTSTRAP) ## Build the package into dist/, if it passes the gates (FLAVOUR, CARD_ARCHITECTURES, SIGNING_KEY)
	@$(BUILD) package $(FLAVOUR) --card-architectures="$$CARD_ARCHITECTURES" --signing-key="$$SIGNING_KEY"

acceptance: env ## Try the package in dist/ as an operator would
	$(BIN)/python -m pytest -v tests/acceptance $(addprefix --ignore=,$(SABOTAGE) $(REPRODUCIBLE) $(WHEEL) $(WALK) $(SIZE))

walk: env $(if $(TEST_DIST),,package) ## Follow the manual on three isolated hosts, from the package to a rollback (as root)
	CI=true $(BIN)/python -m pytest $(WALK)

size: env $(if $(TEST_DIST)$(TEST_CHECKOUT),,package) ## Import, convert, copy and serve a 4.9 GB model under memory limits (as root; needs 20 GB of disk)
	$(BIN)/python -m pytest -v -s $(SIZE)

sabotage: env ## Show that a broken tree gives no package
	$(BIN)/python -m pytest -v $(SABOTAGE)

reproducible: env package ## Build again elsewhere, with no network and no cached stage, and compare
	FLAVOUR=$(FLAVOUR) $(BIN)/python -m pytest -v $(REPRODUCIBLE)

wheel: env ## Install with pip, from a wheel and from git, and serve a model
	$(BIN)/python -m pytest -v $(WHEEL)

clients: env ## Point other people's programs at a sliced model (BATON: an installed bin/baton; CLIENTS: which tests)
	$(BIN)/python -m tests.clients $(if $(BATON),--baton="$$BATON") $(if $(CLIENTS),-k "$$CLIENTS")

bench: env ## Measure Baton beside its peers (BENCH: which parts)
	$(BIN)/python -m tests.benchmarks $(BENCH)

soak: env ## Load three hosts behind NAT for ten minutes (as root; it makes network namespaces)
	$(BIN)/python -m tests.soak

$(BOOTSTRAP): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("Baton needs Python 3.10 or later to set up. Name one: make PYTHON=...")'
	@PYTHONPATH=build $(PYTHON) -m baton_build.bootstrap
	@touch $@
