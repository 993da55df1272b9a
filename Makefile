PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
# Which tests `make test` runs. `MARKS=` is all of them.
MARKS ?= not slow
# The pinned torch and numpy have no builds for Python 3.15, so it takes the newest versions.
PINS = $(shell $(PYTHON) -c 'import sys; print("--constraint constraints.txt" * (sys.version_info < (3, 15)))')

# Without cached bytecode, every job would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow gpu-check lint format docs pins

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("rollmill needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile $(PINS) --editable '.[train,dev]'
	touch $@

demo: install
	$(BIN)/rollmill run

test: install
	$(PYTEST) -m '$(MARKS)'

test-slow: install
	$(PYTEST) -m slow

# Installs nothing, since a GPU node may have no network. VLLM='env/bin/vllm serve' names a vLLM.
gpu-check:
	@PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(if $(wildcard $(VENV)/installed),$(BIN)/python,$(PYTHON)) \
		-m rollmill.gpu_check $(if $(VLLM),--vllm '$(VLLM)')

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/snakefmt --check Snakefile workflow/rules
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix --select I .
	$(BIN)/ruff format .
	$(BIN)/snakefmt Snakefile workflow/rules

docs: install
	$(BIN)/python docs/references.py

# Pins what is installed. A build's local label, such as torch's +cpu, is left to each machine.
pins:
	$(BIN)/python -m pip list --format freeze --exclude-editable --exclude pip | sed 's/+.*//' > constraints.txt
