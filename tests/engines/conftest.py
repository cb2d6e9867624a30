"""These tests run the real vLLM and TRL, so they need the environment of `make test-engines`."""

import contextlib
import itertools
import shutil

import pytest

from rigs.engines.processes import Program, Server
from tensorway.launch.scratch import make_scratch


@pytest.fixture(scope="session")
def scratch():
    """A folder whose path is short enough for vLLM's sockets."""
    folder = make_scratch()
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def new_log(scratch):
    numbers = itertools.count()
    return lambda: scratch / f"{next(numbers)}.log"


@pytest.fixture(scope="module")
def serve(relay_cluster, new_log):
    """Starts a server on a node, without waiting for it. It lasts until the module's tests end."""
    with contextlib.ExitStack() as stack:

        def start(model, node="serve", **options):
            env = {"TENSORWAY_AGENT": relay_cluster.socket(node)}
            return stack.enter_context(Server(new_log(), model, env=env, **options))

        yield start


@pytest.fixture
def start_program(new_log):
    """Calls a function of an importable module in a process that can use vLLM."""
    with contextlib.ExitStack() as stack:
        yield lambda *call, env=None: stack.enter_context(Program(new_log(), *call, env=env))
