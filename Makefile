PYTHON ?= python3
BIN := .venv/bin
# The oldest grpcio-tools that we support: its stubs load under every later protobuf.
STUB_TOOLS := grpcio-tools==1.62.3
# Release 0.1.0, which today's daemons and clients must still work with.
RELEASED := 6c798fc9055293e93bddbeeabc5d51e09e63d0ef
KERNEL := $(wildcard setup.py backends/kernel/*.c backends/kernel/*.h tensorway/memory/*.c)
# These depend on deadlines or link speeds, and load the machine, so they get it to themselves.
TIMED_TESTS := tests/faults/test_chaos.py tests/faults/test_many_clients.py \
	tests/telemetry/test_diagnosis.py tests/planner/test_execution.py
# These start torchrun jobs, Ray clusters and the examples. Each takes half a minute or more.
LAUNCHER_TESTS := tests/torch_side/test_torchrun.py tests/deploy/test_ray.py \
	tests/client/test_prefill_decode.py tests/deploy/test_torchrun.py tests/deploy/test_two_jobs.py
PYTEST_IN_PAIRS := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(TIMED_TESTS:%=--ignore=%)
# Only what is imported gets compiled, and once: tests start hundreds of processes.
INSTALL := $(BIN)/pip install -q --no-compile
INSTALL_FOR_ENGINES := .venv-engines/bin/pip install -q --no-compile --no-warn-conflicts
unexport PYTHONDONTWRITEBYTECODE

.PHONY: gpu-setup gpu-check chaos demo test test-engines test-launchers bench lint stubs check-stubs check-package check-compat check-pythons check-extras

demo: .venv/.base
	$(BIN)/tensorway submit examples/job.yaml --local examples/cluster.yaml --repeat 3 --verify

# The fault tests have deadlines too, but mostly wait, so they run beside each other only.
test: .venv/.test
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	$(PYTEST_IN_PAIRS) --ignore=tests/faults $(LAUNCHER_TESTS:%=--ignore=%)
	$(PYTEST_IN_PAIRS) tests/faults
	$(BIN)/pytest $(TIMED_TESTS)
endif

test-launchers: .venv/.test
	$(PYTEST_IN_PAIRS) $(LAUNCHER_TESTS)

test-engines: .venv-engines/.ready
	.venv-engines/bin/pytest $(or $(ARGS),tests/engines)

bench: .venv-engines/.bench .venv/.bench .venv-released/.ready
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
	$(BIN)/python -m rigs.gpu.check $(ARGS)

lint: .venv/.test check-stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-package: .venv/.test
	$(BIN)/python tests/deploy/check_package.py

check-compat: .venv/.test .venv-released/.ready
	$(BIN)/pytest tests/compat/mixed_releases.py tests/compat/released_faults.py \
		tests/compat/rolling_upgrade.py $(ARGS)

check-pythons:
	$(PYTHON) -m tests.deploy.check_pythons $(ARGS)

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
	$(INSTALL) --group test --group lint
	touch $@

.venv/.bench: .venv/.test
	$(INSTALL) --group bench
	touch $@

# The real vLLM, TRL and Megatron-core, which need other versions of libraries than .venv has.
.venv-engines/.pinned: rigs/engines/requirements.txt
	$(PYTHON) -m venv --clear .venv-engines
	$(INSTALL_FOR_ENGINES) torch==2.13.0
	$(INSTALL_FOR_ENGINES) --no-deps -r $<
	touch $@

.venv-engines/.ready: .venv-engines/.pinned pyproject.toml $(KERNEL)
	$(INSTALL_FOR_ENGINES) -e .
	touch $@

.venv-engines/.bench: .venv-engines/.ready
	$(INSTALL_FOR_ENGINES) --no-deps nixl==1.5.1 nixl-cu12==1.5.1
	touch $@

.venv-released/.ready: Makefile
	@git cat-file -e $(RELEASED) || git fetch -q origin $(RELEASED) || \
		{ echo "This needs commit $(RELEASED). Use a clone with the whole history."; exit 1; }
	$(PYTHON) -m venv --clear .venv-released
	git archive --prefix=source/ $(RELEASED) | tar -x -C .venv-released
	.venv-released/bin/pip install -q --no-compile .venv-released/source
	rm -r .venv-released/source
	touch $@

.venv-stubs/.ready: Makefile
	$(PYTHON) -m venv .venv-stubs
	.venv-stubs/bin/pip install -q "$(STUB_TOOLS)" "setuptools<80"
	touch $@
