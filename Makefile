# Each target first makes a virtual environment, if there is none.
PYTHON ?= python3
VENV ?= .venv
# XLA's GPU compiler needs jax 0.11, and so Python 3.12, on x86-64 Linux. It takes 1.3 GB.
H100_PYTHON ?= python3.12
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

# Arguments: the interpreter, the least minor version of Python 3, and the variable that names it.
# An environment that an older Python has made cannot be mended, so it is made again.
define make_environment
	@$(1) -c 'import sys; sys.exit(0 if sys.version_info >= (3, $(2)) else "This needs Python 3.$(2) or later. Name one, as in: make $(MAKECMDGOALS) $(3)=python3.$(2)")'
	$(1) -m venv $(@D) $$($(@D)/bin/python -c 'import sys; sys.version_info < (3, $(2)) and print("--clear")' 2>/dev/null)
endef

$(VENV)/installed: pyproject.toml
	$(call make_environment,$(PYTHON),11,PYTHON)
	$(VENV)/bin/pip install --quiet --editable '.[dev]'
	touch $@

$(H100_VENV)/installed: pyproject.toml
	$(call make_environment,$(H100_PYTHON),12,H100_PYTHON)
	$(H100_VENV)/bin/pip install --quiet --no-compile --editable . flax hypothesis pytest jax==0.11.2 \
		jax-cuda13-plugin==0.11.2 nvidia-cuda-nvcc nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm
	touch $@
