"""Runs every test here on every platform. `rigs.conformance.harness` says what a platform is."""

import pkgutil

import pytest

from rigs.conformance.harness import Cluster
from rigs.gpu.machines import BEST

PLATFORMS = {
    "host": "rigs.conformance.harness:HostPlatform",
    f"gpu-{BEST}": "rigs.gpu.platforms:GpuPlatform",
    f"mixed-{BEST}": "rigs.gpu.platforms:MixedPlatform",
}


def pytest_collection_modifyitems(items):
    """Leaves out peer access where no node has two GPUs, as it would only repeat "one node"."""

    def repeats(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        return given.get("path") == "peer access" and given["platform"] != f"gpu-{BEST}"

    items[:] = [item for item in items if not repeats(item)]


@pytest.fixture(scope="session", params=PLATFORMS)
def platform(request):
    made = pkgutil.resolve_name(PLATFORMS[request.param])()
    yield made
    getattr(made, "close", lambda: None)()


@pytest.fixture(scope="session")
def running_cluster(platform):
    cluster = Cluster(platform, token="conformance")
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    running_cluster.clear()
