"""Each kind of fault ends its transfer within the default deadline. All the cases run at once."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorway as tw
from rigs import netns
from rigs.faults import CHUNK, PAIR, FaultyCluster, fails, wait_until_copying, weights
from rigs.sets import AttachedSet, waits_for
from tensorway.core.deadlines import DEFAULT_DEADLINE
from tensorway.formats.config.cluster import load_cluster

PROMISED_SECONDS = 10.0
VICTIMS = {
    "killed-agent": ("kill", "agent"),
    "frozen-agent": ("freeze", "agent"),
    "cut-agent": ("cut", "agent"),
    "killed-worker": ("kill", "worker"),
    "frozen-worker": ("freeze", "worker"),
}
CLUSTER = "nodes:\n" + "".join(f"  {name}: {{devices: [cpu:0]}}\n" for name in ("hub", *VICTIMS))
SHAPED = """
nodes:
  trainer: {devices: [cpu:0], networks: {east: 20Mbit}}
  relay-a: {devices: [cpu:0], networks: {east: 20Mbit, west: 20Mbit}}
  relay-b: {devices: [cpu:0], networks: {east: 20Mbit, west: 20Mbit}}
  serve: {devices: [cpu:0], networks: {west: 20Mbit}}
"""


def seconds_to_fail(transfer, *words):
    struck = time.monotonic()
    fails(transfer, *words)
    return time.monotonic() - struck


def lose_a_daemon(rig, node):
    # Different hints keep this copy from sharing a plan with the other cases' copies.
    hints = tw.Hints(chunk_size=CHUNK, max_paths=1 + list(VICTIMS).index(node))
    policy, rollout = rig.group("hub", "policy", version=1), rig.group(node, "rollout")
    (pull,) = rollout.start_pull(policy, hints=hints)
    wait_until_copying(pull, rollout.arrays[0]["w"])
    rig.inject(*VICTIMS[node], node)
    return seconds_to_fail(pull, node)


def lose_a_client(rig, act):
    writer, rollout = rig.remote("hub", act), rig.group("hub", "rollout")
    writer.call("hold", 1)
    (pull,) = rollout.start_pull(act, version=1)
    waits_for(pull, "still inside write")
    rig.signal(act, writer.pid)
    return seconds_to_fail(pull, f"rank 0 of {act}")


def lose_the_coordinator(rig):
    (pull,) = rig.group("serve", "rollout").start_pull("policy")
    waits_for(pull, "no set named policy")
    rig.inject("freeze", "agent")
    return seconds_to_fail(pull, "coordinator")


def test_every_fault_is_reported_within_ten_seconds(tmp_path_factory):
    first, second = tmp_path_factory.mktemp("victims"), tmp_path_factory.mktemp("coordinator")
    with (
        FaultyCluster(first, CLUSTER, proxied=["cut-agent"], deadline=DEFAULT_DEADLINE) as rig,
        FaultyCluster(second, PAIR, deadline=DEFAULT_DEADLINE) as lesser,
        ThreadPoolExecutor(len(VICTIMS) + 3) as pool,
    ):
        faults = {node: pool.submit(lose_a_daemon, rig, node) for node in VICTIMS}
        faults |= {act: pool.submit(lose_a_client, rig, act) for act in ("kill", "freeze")}
        faults["coordinator"] = pool.submit(lose_the_coordinator, lesser)
        seconds = {name: fault.result() for name, fault in faults.items()}
    assert max(seconds.values()) < PROMISED_SECONDS, seconds


def test_a_pulled_data_cable_is_reported_within_ten_seconds(tmp_path):
    """The agent still reaches its coordinator. A second relay only seems to offer a route."""
    if reason := netns.unavailable():
        pytest.skip(reason)
    (declared := tmp_path / "declared.yaml").write_text(SHAPED)
    with (
        netns.shaped_cluster(load_cluster(declared).topology, tmp_path) as cluster,
        tw.connect(cluster.socket("trainer")) as trainer,
        tw.connect(cluster.socket("serve")) as serve,
    ):
        AttachedSet(trainer, "policy", weights(0)).write(1, weights(1))
        rollout = AttachedSet(serve, "rollout", weights(0))
        (pull,) = rollout.start_pull("policy")
        wait_until_copying(pull, rollout.arrays[0]["w"])
        cluster.namespaces.set_link("serve", "west", up=False)
        assert seconds_to_fail(pull, "node serve is cut off") < PROMISED_SECONDS
