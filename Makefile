# Every target but test-gpu sets up what it needs in .venv, given only Python 3.11 or later and make.
PYTHON ?= python3
TEST_PARTS ?= $(HOME)/.cache/podguard-parts
export TEST_PARTS
unexport PYTHONDONTWRITEBYTECODE  # tests start thousands of Pythons
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo test test-slow test-projects test-pythons test-gpu test-live chaos bench lint parts pyz lock

demo: $(READY)  # with a fresh state, since podguard would otherwise remember the lying tag
	@state=$$(mktemp -d); PODGUARD_HOME=$$state PODGUARD_SIM_SCENARIO=examples/lying-tag.toml \
	$(BIN)/podguard run examples/train.py --gpu any --provider sim; \
	status=$$?; rm -rf $$state; exit $$status

test: $(READY)
	$(BIN)/pytest -q -n 5 --dist loadgroup -m "not (slow or heavy or project)"

test-slow: $(READY)  # failures from end to end, and what needs the real parts
	$(BIN)/pytest -q -n 5 --dist loadgroup -m "(slow or heavy) and not project"

test-projects: $(READY) parts  # other people's kinds of project, with real packages and a real model
	$(BIN)/pytest -q -n 2 --dist loadgroup -m project

test-pythons: test-python-oldest test-python-newest  # the entrypoint's tests

test-python-%: parts
	$(TEST_PARTS)/python-$*/bin/python -m pytest -q -p no:cacheprovider -m "not heavy" tests/entrypoint

test-gpu:  # installs nothing: PYTHON needs pytest and a torch for this GPU
	TEST_NEEDS_GPU=1 $(PYTHON) -m pytest -q -s -p no:cacheprovider tests/gpu

test-live: $(READY)  # rents a real pod for a few minutes
	$(BIN)/python -m tests.live

chaos: $(READY) parts
	$(BIN)/python -m tests.chaos 1000

bench: $(READY) parts
	$(BIN)/python -m benchmarks $(ONLY)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

parts:
	PYTHON=$(PYTHON) scripts/install-parts

pyz:
	mkdir -p dist
	PYTHONPATH=entrypoint $(PYTHON) -m podguard_entrypoint.archive dist/podguard-entrypoint.pyz

lock: $(READY)
	$(BIN)/uv pip compile pyproject.toml --group dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet -o requirements-dev.txt

# torch stands outside the lock, because which of its wheels is wanted depends on the machine.
$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q --no-deps -e .
	touch $@
