import pytest


@pytest.fixture
def rig(cluster):
    """The module's own `cluster`, which is whole again after each test."""
    yield cluster
    cluster.end_test()
