BIN := .venv/bin
# Test files at a time. Each may take 6 GiB. On real NPUs, which engines cannot share, use 0.
JOBS ?= 2
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest -q -n $(JOBS) --dist loadfile

# Without cached bytecode, every engine that a test starts takes a minute longer.
unexport PYTHONDONTWRITEBYTECODE
# For the tests that run CMake, on a machine that has none.
export PATH := $(PATH):$(CURDIR)/$(BIN)

.PHONY: help setup demo lint check test test-engines test-releases format dist
.NOTPARALLEL:

help: ## list these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-14s %s\n", $$1, $$2 }' Makefile

setup: ## make .venv, as every other target does by itself
	@scripts/setup-venv

demo: setup ## answer a long prompt twice, the second time from the cache
	$(BIN)/lmcache-ascend demo $(ARGS)

lint: setup ## style, types and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

check: lint ## the quick loop: lint, and the tests that take no time
	$(PYTEST) -m "not slow and not engine" $(ARGS)

test: lint ## every test that needs no engine, and hits on real engines, on the fake NPU
	scripts/install-test-servers.sh
	$(PYTEST) -m "basic or not engine" $(ARGS)

test-engines: setup ## the other full engines: model families, graphs, many ranks, two hosts, the examples
	scripts/install-test-servers.sh
	$(PYTEST) -m "engine and not basic" $(ARGS)

test-releases: setup ## the schedulers and engines of older vllm-ascend releases, each in its own environment
	$(BIN)/python scripts/test_releases.py $(ARGS)

format: setup ## fix what can be fixed by a tool
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

dist: setup ## an sdist and a wheel, in dist/
	$(BIN)/python -m build
