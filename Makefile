PYTHON ?= python3
BIN := .venv/bin
# The oldest grpcio-tools that we support: its stubs load under every later protobuf.
STUB_TOOLS := grpcio-tools==1.62.3
KERNEL := $(wildcard setup.py backends/kernel/*.c backends/kernel/*.h)
# These depend on deadlines or link speeds, so they get the machine to themselves.
TIMED_TESTS := tests/faults tests/telemetry/test_diagnosis.py tests/planner/test_execution.py

.PHONY: gpu-setup gpu-check chaos demo test bench lint stubs check-stubs check-package check-extras

demo: .venv/.base
	$(BIN)/tensorway submit examples/job.yaml --local examples/cluster.yaml --repeat 3 --verify

# Tests start hundreds of processes. Where Python writes no bytecode, each would compile it all.
test: .venv/.test
	$(BIN)/python -m compileall -q tensorway backends coordinator nodeagent planner protos tests benchmarks
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(BIN)/pytest -n 2 --dist loadfile $(TIMED_TESTS:%=--ignore=%)
	$(BIN)/pytest $(TIMED_TESTS)
endif

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# As root: it makes network namespaces.
chaos: .venv/.base
	$(BIN)/python -m benchmarks.chaos $(ARGS)

# The only step of the GPU check that needs the network.
gpu-setup: .venv/.test
	$(BIN)/pip install -q nvidia-nccl-cu13 nvidia-cuda-runtime
	touch .venv/.gpu

gpu-check:
	@nvidia-smi -L 2>/dev/null || { echo "This machine has no GPU. 'make test' runs the GPU code on test doubles."; exit 1; }
	test -e .venv/.gpu || $(MAKE) gpu-setup
	$(BIN)/tensorway doctor --require-gpu
	HF_HUB_OFFLINE=1 $(BIN)/pytest --timeout 90 --session-timeout 400 --maxfail 10 -k hardware tests/gpu tests/conformance
	$(BIN)/python -m benchmarks.gpu

lint: .venv/.test check-stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-package: .venv/.test
	$(BIN)/python tests/deploy/check_package.py

check-extras: .venv/.base
	$(BIN)/python -m tests.deploy.check_extras $(ARGS)

stubs: .venv-stubs/.ready
	.venv-stubs/bin/python protos/generate.py

check-stubs: .venv-stubs/.ready
	.venv-stubs/bin/python protos/generate.py --check

.venv/.base: pyproject.toml $(KERNEL)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q "pip>=25.1"
	$(BIN)/pip install -q -e ".[hf]"
	touch $@

.venv/.test: .venv/.base
	$(BIN)/pip install -q --group test --group lint
	touch $@

.venv/.bench: .venv/.test
	$(BIN)/pip install -q --group bench
	touch $@

.venv-stubs/.ready: Makefile
	$(PYTHON) -m venv .venv-stubs
	.venv-stubs/bin/pip install -q "$(STUB_TOOLS)" "setuptools<80"
	touch $@
