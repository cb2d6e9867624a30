import contextlib
import secrets

import pytest

import tensorway as tw

# pytest explains a failed assertion only in test modules, unless it is told of others.
pytest.register_assert_rewrite("rigs")

# They need the environment of `make test-engines`, which names them.
collect_ignore = ["engines"]

RELAY_CLUSTER = """
nodes:
  trainer: {devices: [cpu:0, cpu:1], networks: {east: 25Gbit}}
  gateway: {devices: [cpu:0], networks: {east: 25Gbit, west: 10Gbit}}
  serve: {devices: [cpu:0, cpu:1], networks: {west: 10Gbit}}
"""


@pytest.fixture(scope="session")
def relay_cluster(tmp_path_factory):
    """Real daemons, shared by the tests that do them no harm. Only `gateway` reaches `serve`."""
    path = tmp_path_factory.mktemp("relay") / "cluster.yaml"
    path.write_text(RELAY_CLUSTER)
    with tw.LocalCluster(path) as cluster:
        yield cluster


@pytest.fixture
def connect(relay_cluster):
    """Gives a client on a node of the shared cluster, and closes it after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda node: stack.enter_context(tw.connect(relay_cluster.socket(node)))


@pytest.fixture
def unique():
    """Makes a set's name unique to this test, because the coordinator remembers old sets."""
    suffix = secrets.token_hex(3)
    return lambda name: f"{name}-{suffix}"


def pytest_collection_modifyitems(items):
    """Runs the longest files first, so that the test processes finish at about the same time."""
    longest = ("test_doctor.py", "test_layouts.py")
    items.sort(key=lambda item: item.path.name not in longest)
