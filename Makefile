# Each target first makes a virtual environment, if there is none.
PYTHON ?= python3
VENV ?= .venv

.PHONY: train test lint

train: $(VENV)/installed
	$(VENV)/bin/adam-jax train

test: $(VENV)/installed
	$(VENV)/bin/python -m pytest -q --numprocesses auto --dist worksteal

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable '.[dev]'
	touch $@
