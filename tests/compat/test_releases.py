"""What agents say of their release when they onboard, and what the coordinator makes of it."""

import json
import subprocess
import sys

import grpc
import pytest

import tensorway as tw
from tensorway.core.cluster.registers import RegisterSet
from tensorway.core.cluster.topology import Device, Node
from tensorway.core.release import (
    FEATURES,
    FIRST_RELEASE,
    PLAN_TABLES,
    RELEASE,
    Release,
    common_features,
    require_feature,
)
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.values import encode_node
from tensorway.protos.coordinator_pb2_grpc import CoordinatorStub

TODAY = Release(RELEASE, FEATURES)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    path = tmp_path_factory.mktemp("releases") / "cluster.yaml"
    path.write_text("nodes: {real: {devices: [cpu:0]}}")
    with tw.LocalCluster(path) as cluster:
        yield cluster


def onboard(cluster, name, **stated):
    """As an agent of another release would. It sends no heartbeat, so it is soon lost."""
    node = encode_node(Node(name, (Device("cpu:0", RegisterSet.uniform(1, 1024)),)))
    with grpc.insecure_channel(cluster.coordinator) as channel:
        request = pb.OnboardNodeAgentRequest(node=node, incarnation=1, **stated)
        CoordinatorStub(channel).OnboardNodeAgent(request, timeout=60)


def status(cluster, *flags):
    command = [sys.executable, "-m", "tensorway", "status", "--coordinator", cluster.coordinator]
    return subprocess.check_output([*command, *flags], text=True, timeout=60)


def test_status_shows_each_release_but_not_an_agent_that_was_refused(cluster):
    onboard(cluster, "silent")
    onboard(cluster, "later", release="9.0.0", features=[PLAN_TABLES, "unheard-of"])
    with pytest.raises(grpc.RpcError) as refusal:
        onboard(cluster, "unservable", release="9.1.0", features=["plan-tables-7"])
    # An agent stops at this code, where it would try again after others.
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert refusal.value.details() == (
        "node unservable runs release 9.1.0, which lacks the feature 'plan-tables-1' "
        f"that a coordinator of {RELEASE} needs"
    )

    cluster.process("real").stop()  # A node that is lost keeps its release.
    shown = json.loads(status(cluster, "--json"))
    assert shown["coordinator"] == {"release": RELEASE}
    assert {node["name"]: (node["release"], node["features"]) for node in shown["nodes"]} == {
        "real": (RELEASE, sorted(FEATURES)),
        "silent": ("0.1.0", []),
        "later": ("9.0.0", ["plan-tables-1", "unheard-of"]),
    }
    rows = {row[0]: row for line in status(cluster).splitlines() if (row := line.split())}
    assert (rows["real"][1], rows["real"][-1]) == ("lost", RELEASE)
    assert (rows["silent"][-1], rows["later"][-1]) == ("0.1.0", "9.0.0")
    assert rows["Coordinator:"] == ["Coordinator:", "release", RELEASE]


def test_a_feature_is_common_only_if_every_node_and_this_release_have_it():
    later = Release("9.0.0", FEATURES | {"unheard-of"})
    assert PLAN_TABLES in common_features({"a": TODAY, "b": later})
    assert common_features({"b": later}) == FEATURES
    assert common_features({"a": TODAY, "old": FIRST_RELEASE, "b": later}) == set()


def test_a_refusal_names_the_node_that_lacks_the_feature():
    require_feature({"a": TODAY, "b": TODAY}, PLAN_TABLES, "this copy")
    with pytest.raises(tw.InputError, match=r"node old runs release 0\.1\.0, .* this copy needs"):
        require_feature({"a": TODAY, "old": FIRST_RELEASE}, PLAN_TABLES, "this copy")
