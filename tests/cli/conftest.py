import os

import pytest

from rigs.commands import JobRunner
from tensorway.launch.local import LocalCluster

CLUSTER = """\
registers: {count: 4, size: 1MiB}
nodes:
  trainer: {devices: [cpu:0, cpu:1, cpu:2, cpu:3], networks: {east: 25Gbit}}
  serve-0: {devices: [cpu:0, cpu:1], networks: {east: 25Gbit, west: 10Gbit}}
  serve-1: {devices: [cpu:0, cpu:1], networks: [west]}
"""


@pytest.fixture(autouse=True)
def no_ambient_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TENSORWAY_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    (data / "cluster.yaml").write_text(CLUSTER)
    with LocalCluster(data / "cluster.yaml", data_dir=data) as cluster:
        yield JobRunner(cluster, data)
