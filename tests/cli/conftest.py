import os

import pytest
import yaml

from rigs.commands import tensorway
from tensorway.launch.local import LocalCluster

CLUSTER = """\
registers: {count: 4, size: 1MiB}
nodes:
  trainer: {devices: [cpu:0, cpu:1, cpu:2, cpu:3], networks: {east: 25Gbit}}
  serve-0: {devices: [cpu:0, cpu:1], networks: {east: 25Gbit, west: 10Gbit}}
  serve-1: {devices: [cpu:0, cpu:1], networks: [west]}
"""


class Site:
    """A running cluster, and the folder that its agents load from and save to."""

    def __init__(self, cluster, data):
        self.cluster = cluster
        self.data = data

    def run(self, *words):
        return tensorway(*words, "--coordinator", self.cluster.coordinator)

    def job(self, source, *destinations, **more):
        path = self.data / "job.yaml"
        job = {"source": source, "destinations": list(destinations), **more}
        path.write_text(yaml.safe_dump(job, sort_keys=False))
        return path

    def submit(self, source, *destinations, flags=(), **more):
        job = self.job(source, *destinations, **more)
        return self.run("submit", job, "--json", "--wait=0", *flags)

    def sets(self):
        return sorted(each["name"] for each in self.run("status", "--json").json["sets"])


@pytest.fixture(autouse=True)
def no_ambient_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TENSORWAY_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    (data / "cluster.yaml").write_text(CLUSTER)
    with LocalCluster(data / "cluster.yaml", data_dir=data) as cluster:
        yield Site(cluster, data)
