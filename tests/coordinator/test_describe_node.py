import asyncio

import pytest

from tensorway.coordinator.config import CoordinatorConfig
from tensorway.coordinator.rpc.handler import Handler, log
from tensorway.formats.config.cluster import load_cluster
from tensorway.protos.coordinator_pb2 import DescribeNodeRequest

WARNING = "node 'sevre' is not in the cluster file, which has 'serve'"


@pytest.mark.parametrize(("name", "logged"), [("sevre", [WARNING]), ("serve", []), ("", [])])
def test_a_mistyped_node_name_is_warned_of(tmp_path, caplog, monkeypatch, name, logged):
    # A command run in this process may have cut the package's logger off from the root.
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    (tmp_path / "cluster.yaml").write_text("nodes: {serve: {devices: [cpu:0]}}")
    config = CoordinatorConfig(cluster=load_cluster(tmp_path / "cluster.yaml"))
    asyncio.run(Handler(config, None, None).DescribeNode(DescribeNodeRequest(name=name), None))
    assert caplog.messages == logged
