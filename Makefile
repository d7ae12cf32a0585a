# Each target first makes a virtual environment, if there is none.
PYTHON ?= python3
VENV ?= .venv
# This one has the newest jax and XLA's GPU compiler.
H100_VENV ?= .venv-h100

.PHONY: train test test-slow lint docs compiled test-compiled

train: $(VENV)/installed
	$(VENV)/bin/adam-jax train

test: $(VENV)/installed
	$(VENV)/bin/python -m pytest -q --numprocesses auto --dist worksteal

test-slow: $(VENV)/installed
	$(VENV)/bin/python -m pytest -q --numprocesses auto --dist worksteal -m slow

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

docs: $(VENV)/installed
	$(VENV)/bin/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

compiled: $(H100_VENV)/installed
	JAX_PLATFORMS=cpu $(H100_VENV)/bin/python -m benchmarks.compiled

test-compiled: $(H100_VENV)/installed
	JAX_PLATFORMS=cpu $(H100_VENV)/bin/python -m pytest -q tests/h100

# An environment that an older Python has made cannot be mended, so it is made again.
is_new = sys.version_info >= (3, 15)
define install
	@$(PYTHON) -c 'import sys; $(is_new) or sys.exit("This needs Python 3.15 or later. Name one, as in: make $(MAKECMDGOALS) PYTHON=python3.15")'
	$(PYTHON) -m venv $(@D) $$($(@D)/bin/python -c 'import sys; $(is_new) or print("--clear")' 2>/dev/null)
	$(@D)/bin/pip install --quiet --editable '.[$(1)]' $(2)
	touch $@
endef

$(VENV)/installed: pyproject.toml
	$(call install,dev)

$(H100_VENV)/installed: pyproject.toml
	$(call install,h100,--no-compile)
