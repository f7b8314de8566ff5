PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test lint stubs lab test-cluster test-numa test-wheel

demo: $(VENV)/.run
	nearfit demo $(ARGS)

test: $(VENV)/.dev
	pytest $(ARGS)

lint: $(VENV)/.dev
	ruff check .
	ruff format --check .
	mypy
	lint-imports
	hack/stubs --check

stubs: $(VENV)/.dev
	hack/stubs

test-wheel: $(VENV)/.dev
	hack/try-wheel

# The targets below need root on Debian; see hack/lab/README.md.
lab:
	hack/lab/install-tools

test-cluster: $(VENV)/.dev lab
	hack/lab/cluster pytest tests/cluster/test_slices.py tests/cluster/test_restarts.py $(ARGS)
	LAB_SHOW_NUMA=1 LAB_TOPOLOGY_POLICY=single-numa-node \
	  hack/lab/cluster pytest tests/cluster/test_whole_gpus.py $(ARGS)

test-numa: $(VENV)/.dev lab
	VM_NODE_MIB=3072 hack/lab/numa-vm hack/lab/cluster pytest --timeout 1200 tests/vm/test_pages.py $(ARGS)

$(VENV)/.run: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.run
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@
