PYTHON ?= python3
VENV ?= .venv
MACHINE ?= $(shell uname -m)
KIT = dist/nearfit-gpu-check-$(MACHINE).pyz
# The release that test-upgrade starts from and rolls back to.
RELEASE = 4a9dd58
RELEASE_DIR = $(abspath $(VENV))/release-$(RELEASE)
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test goldens lint stubs constraints manifests lab test-wheel
.PHONY: test-cluster test-delivery test-scheduler test-install test-upgrade test-faults test-numa test-systemd
.PHONY: test-pool test-rollouts bench-pool
.PHONY: bench bench-exporter bench-packing bench-scheduler bench-ray gpu-check gpu-kit test-gpu-kit screenshot

demo: $(VENV)/.run
	nearfit demo $(ARGS)

test: $(VENV)/.dev
	pytest -n 4 $(ARGS)

# Rewrites tests/fixtures/golden from the product's output. Review the diff: each line is a change for users.
goldens: $(VENV)/.dev
	UPDATE_GOLDENS=1 pytest tests/golden $(ARGS)

lint: $(VENV)/.dev
	ruff check .
	ruff format --check .
	mypy
	lint-imports
	hack/stubs --check

stubs: $(VENV)/.dev
	hack/stubs

constraints: $(VENV)/.run
	hack/pin

manifests:
	hack/manifests

test-wheel: $(VENV)/.dev
	hack/try-wheel

bench: $(VENV)/.dev
	GRPC_VERBOSITY=ERROR python -m hack.bench.node $(ARGS)

bench-exporter: $(VENV)/.dev
	python -m hack.bench.exporter $(ARGS)

bench-packing: $(VENV)/.dev
	python -m hack.bench.packing $(ARGS)

bench-ray: $(VENV)/.dev
	python -m hack.bench.ray $(ARGS)

gpu-check: $(KIT)
	$(PYTHON) $(KIT) --output dist/gpu-check-results $(ARGS)

gpu-kit: $(KIT)

test-gpu-kit: $(VENV)/.dev $(KIT)
	GPU_CHECK="$$(command -v $(PYTHON)) $(KIT)" pytest -n 4 tests/gpu_check/test_check.py $(ARGS)

$(KIT): constraints.txt $(shell find plugin/nearfit hack/gpu_check -name '*.py')
	$(MAKE) --no-print-directory $(VENV)/.run
	python -m hack.gpu_check.kit --machine $(MACHINE) $@

screenshot: $(VENV)/.dev
	python hack/screenshot.py docs/top.svg

# The targets below need root on Debian; see hack/lab/README.md.
lab:
	hack/lab/install-tools

test-cluster: $(VENV)/.dev lab
	hack/lab/cluster pytest tests/cluster/test_slices.py tests/cluster/test_restarts.py \
	  tests/cluster/test_exporter.py tests/cluster/test_ray.py tests/cluster/test_prometheus.py \
	  tests/cluster/test_tenants.py tests/cluster/test_dra_driver.py tests/cluster/test_kubelet_restarts.py $(ARGS)
	hack/lab/cluster pytest tests/cluster/test_quota.py $(ARGS)
	LAB_SHOW_NUMA=1 LAB_TOPOLOGY_POLICY=single-numa-node \
	  hack/lab/cluster pytest tests/cluster/test_whole_gpus.py $(ARGS)
	LAB_SHOW_NUMA=1 LAB_KUBELET_CONFIG="$$(cat tests/fixtures/static-managers.yaml)" \
	  hack/lab/cluster pytest tests/cluster/test_managers.py $(ARGS)

test-delivery: $(VENV)/.dev lab
	LAB_KUBELET_CONFIG="nodeStatusUpdateFrequency: 1s" hack/lab/cluster pytest tests/cluster/test_delivery.py $(ARGS)

test-scheduler: $(VENV)/.dev lab
	LAB_SHOW_NUMA=1 hack/lab/cluster pytest tests/cluster/test_scheduler.py tests/cluster/test_gangs.py $(ARGS)

bench-scheduler: $(VENV)/.dev lab
	hack/lab/cluster python -m hack.bench.scheduler $(ARGS)

test-install: $(VENV)/.dev lab
	hack/lab/build-image
	hack/lab/cluster pytest tests/cluster/test_quick_start.py $(ARGS)
	hack/lab/cluster pytest tests/cluster/test_chart.py tests/cluster/test_install.py $(ARGS)
	LAB_FEATURE_GATES=MutatingAdmissionPolicy=true LAB_RUNTIME_CONFIG=admissionregistration.k8s.io/v1beta1=true \
	  hack/lab/cluster pytest tests/cluster/test_convert_policy.py $(ARGS)

test-pool: $(VENV)/.dev lab
	hack/lab/build-image
	hack/lab/cluster pytest -rP tests/cluster/test_churn.py $(ARGS)
	hack/lab/cluster pytest tests/cluster/test_node_status.py $(ARGS)
	hack/lab/cluster pytest tests/cluster/test_scheduler_one_pool.py $(ARGS)

test-rollouts: $(VENV)/.dev lab
	hack/lab/build-image
	hack/lab/cluster pytest tests/cluster/test_rollouts.py $(ARGS)

bench-pool: $(VENV)/.dev lab
	hack/lab/build-image
	hack/lab/cluster python -m hack.bench.upgrade
	LAB_SHOW_NUMA=1 hack/lab/cluster python -m hack.bench.pod_start

test-upgrade: $(VENV)/.dev $(RELEASE_DIR)/.installed lab
	RELEASE_DIR=$(RELEASE_DIR) hack/lab/cluster pytest tests/cluster/test_upgrade.py $(ARGS)

test-faults: $(VENV)/.dev lab
	hack/lab/cluster pytest tests/cluster/test_crashes.py tests/cluster/test_migration.py $(ARGS)

test-numa: $(VENV)/.dev lab
	VM_NODE_MIB=3072 hack/lab/numa-vm hack/lab/cluster pytest --timeout 1200 tests/vm/test_pages.py $(ARGS)
	hack/lab/numa-vm pytest --timeout 1200 tests/vm/test_qrm.py $(ARGS)

test-systemd: $(VENV)/.dev lab
	hack/lab/build-image
	VM_SYSTEMD=1 VM_NODES=3 VM_NODE_MIB=3072 hack/lab/numa-vm hack/lab/cluster \
	  pytest -v --timeout 2400 tests/vm/test_systemd.py $(ARGS)

$(VENV)/.run: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.run
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

# With the dependencies that the release pinned, which need not be today's.
$(RELEASE_DIR)/.installed: | $(VENV)/.run
	@git cat-file -e '$(RELEASE)^{commit}' 2>/dev/null || \
	  { echo "This clone lacks release $(RELEASE). If it is shallow, run 'git fetch --unshallow'." >&2; exit 1; }
	source=$$(mktemp -d) && trap 'rm -rf "$$source"' EXIT && git archive $(RELEASE) | tar -x -C "$$source" && \
	  $(VENV)/bin/pip install --quiet --disable-pip-version-check --no-warn-conflicts --upgrade \
	    --target $(@D) --constraint "$$source/constraints.txt" "$$source"
	touch $@
