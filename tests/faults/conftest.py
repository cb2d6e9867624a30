import pytest


@pytest.fixture
def rig(cluster):
    """The test module's shared `cluster`, which is restored after each test."""
    yield cluster
    cluster.end_test()
