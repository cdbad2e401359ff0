# Each target installs what it needs into .venv. To try another torch: make test TORCH=torch==2.11.0 VENV=.venv-old
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
RUN = $(VENV)/bin/python -m

.PHONY: demo test lint kernels kernels-oldest gpu docs benchmarks counts

demo: $(VENV)/has-examples
	$(RUN) examples.soccer demo

test: $(VENV)/has-test
	$(RUN) pytest -n 2

lint: $(VENV)/has-test $(VENV)/has-lint
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy

kernels: $(VENV)/has-test
	env -u TRITON_INTERPRET $(RUN) tests.support.compile_kernels

kernels-oldest: $(VENV)/has-test $(VENV)/triton-3.6.0
	env -u TRITON_INTERPRET PYTHONPATH=$(VENV)/triton-3.6.0 $(RUN) tests.support.compile_kernels

gpu: $(VENV)/has-test
	$(RUN) benchmarks.gpu

docs: $(VENV)/has-docs
	$(RUN) sphinx -W --keep-going docs docs/_build

# Runs every benchmark, and rewrites the docs' tables and plots from the results.
benchmarks: $(VENV)/has-test $(VENV)/has-benchmarks
	$(RUN) pytest benchmarks/ --benchmark-only --benchmark-json $(VENV)/results.json
	$(RUN) benchmarks.report $(VENV)/results.json

# The benchmarks that assert counts of operations and bytes, which hold on a busy machine.
counts: $(VENV)/has-test $(VENV)/has-benchmarks
	$(RUN) pytest benchmarks/ --benchmark-only -k "scaling or gpu_counts or computes_what_we_do"

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/triton-%: | $(VENV)/bin/python
	$(RUN) pip install --quiet --no-deps --target $@ triton==$*

$(VENV)/has-%: pyproject.toml | $(VENV)/bin/python
	$(RUN) pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@
