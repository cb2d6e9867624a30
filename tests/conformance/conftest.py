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
