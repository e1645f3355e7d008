PYTHON ?= python3
TESTBED ?= /opt/runnerd-testbed
# More than a small machine has cores, as the tests often wait.
WORKERS ?= 8
VENV := .venv
BIN := $(VENV)/bin
RUNNER := $(wildcard $(TESTBED)/runner/lib/actions-runner)

.PHONY: demo test bench lint check-install testbed

# With the testbed installed, the demo uses GitHub's real runner.
demo: $(BIN)/runnerd
	$(BIN)/runnerd demo $(if $(RUNNER),--runner-dir $(RUNNER))

test: $(VENV)/installed
	TESTBED=$(TESTBED) TEST_USER=$(TEST_USER) tests/testbed/isolate.sh $(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal $(ARGS)

# Compiled first, as an installed runnerd is.
bench: $(VENV)/installed
	$(BIN)/python -m compileall -q runnerd
	TESTBED=$(TESTBED) TEST_USER=$(TEST_USER) tests/testbed/isolate.sh $(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs a wheel, and then the last commit by its git URL, and runs the demo of each.
check-install: $(VENV)/installed
	tests/check-install.sh $(abspath $(BIN))/python

# Needs root.
testbed:
	tests/testbed/install.sh $(TESTBED)

# Made once, because making it again with another Python would break it.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "runnerd needs Python 3.11 or later; name one, as in: make PYTHON=python3.12 $(MAKECMDGOALS)")'
	$(PYTHON) -m venv $(VENV)

# Without the tools for development, which would make a first `make demo` much slower.
$(BIN)/runnerd: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
