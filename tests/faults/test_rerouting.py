"""When a route fails and another exists, a new attempt takes the other."""

import pytest

import tensorway as tw
from rigs.faults import SLOWLY, FaultyCluster, fails, hops, unique, wait_until_copying, weights
from rigs.sets import WAIT

# Each relay has half the ends' bandwidth, so a plan uses both.
CLUSTER = """
nodes:
  trainer: {devices: [cpu:0], networks: {east: 10Gbit}}
  relay-a: {devices: [cpu:0], networks: {east: 5Gbit, west: 5Gbit}}
  relay-b: {devices: [cpu:0], networks: {east: 5Gbit, west: 5Gbit}}
  serve-a: {devices: [cpu:0], networks: {west: 10Gbit}}
  serve-b: {devices: [cpu:0], networks: {west: 10Gbit}}
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with FaultyCluster(
        tmp_path_factory.mktemp("rerouting"), CLUSTER, proxied=["relay-a"]
    ) as cluster:
        yield cluster


def rehearse(rig, source, *groups, hints=SLOWLY):
    """Copies once with no fault to learn the route, then starts the same copy onto zeros."""
    client, names = rig.client("serve-b"), [group.name for group in groups]
    route = hops(client.copy(source, names, 1, hints=tw.Hints(chunk_size=4096)).wait(WAIT))
    for group in groups:
        with pytest.raises(InterruptedError), group.handles[0].write(1):
            group.arrays[0]["w"][...] = 0
            raise InterruptedError
    copy = client.copy(source, names, 1, hints=hints)
    wait_until_copying(copy, *(group.arrays[0]["w"] for group in groups))
    return copy, route


@pytest.mark.parametrize(("act", "part"), [("kill", "node"), ("freeze", "node"), ("cut", "agent")])
def test_a_lost_relay_is_routed_around(rig, act, part):
    policy, rollout = rig.group("trainer", "policy", version=1), rig.group("serve-a", "rollout")
    copy, route = rehearse(rig, policy.name, rollout)
    assert ("relay-a", "serve-a") in route
    rig.inject(act, part, "relay-a")
    assert hops(copy.wait(WAIT)) == {("trainer", "relay-b"), ("relay-b", "serve-a")}
    rollout.check(1, weights(1))


def test_a_relays_dead_worker_is_replaced_and_the_copy_completes(rig):
    policy, rollout = rig.group("trainer", "policy", version=1), rig.group("serve-a", "rollout")
    copy, _ = rehearse(rig, policy.name, rollout)
    rig.inject("kill", "worker", "relay-b")
    copy.wait(WAIT)
    rollout.check(1, weights(1))
    assert "trying again: the worker of relay-b/cpu:0 died" in rig.process().log.read_text()


@pytest.mark.parametrize("lost", ["origin", "mirror"])
def test_one_of_several_sources_is_lost(rig, lost):
    origin, rollout = (
        rig.remote("trainer", name := unique("policy")),
        rig.group("serve-a", "rollout"),
    )
    origin.call("write", 1, WAIT)
    mirror = rig.remote("relay-a", unique("mirror"))
    mirror.call("pull", name, 1)
    assert mirror.call("read", WAIT) == 1
    # A source never waits, so it needs even smaller chunks to still be running when the fault
    # comes.
    copy, route = rehearse(rig, name, rollout, hints=tw.Hints(chunk_size=32))
    assert {("relay-a", "serve-a"), ("trainer", "relay-b")} <= route
    assert ("trainer", "relay-a") not in route
    (origin if lost == "origin" else mirror).kill()
    taken = hops(copy.wait(WAIT))
    assert (("trainer", "relay-a") in taken) == (lost == "mirror")
    assert (("trainer", "relay-b") in taken) == (lost == "mirror")
    rollout.check(1, weights(1))


@pytest.mark.parametrize(("act", "part"), [("kill", "agent"), ("freeze", "worker")])
def test_a_dead_replica_that_was_passing_data_on_fails_alone(rig, act, part):
    policy = rig.group("trainer", "policy", version=1)
    doomed, survivor = rig.group("serve-a", "doomed"), rig.group("serve-b", "survivor")
    copy, route = rehearse(rig, policy.name, doomed, survivor)
    assert ("serve-a", "serve-b") in route
    rig.inject(act, part, "serve-a")
    fails(copy, doomed.name, "serve-a")
    assert copy.result.destinations[survivor.name] is None
    survivor.check(1, weights(1))
