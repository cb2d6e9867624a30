"""Plans for nodes with a NIC for each GPU, run by real backends on the doubles.

Each GPU runs its work strictly in the order issued, so a wrong order between the hops that regroup
bytes and those that cross the network is a deadlock.
"""

import contextlib
from dataclasses import replace

import pytest

from rigs.conformance.harness import Cluster, Scene, every_other, transposed
from rigs.conformance.tensors import random_bits, split
from rigs.gpu.machines import on_doubles
from rigs.gpu.platforms import GpuPlatform
from tensorway.core.cluster.topology import Fabric, Membership, Topology

SHAPES = {"w": (384, 192), "odd": (67, 33)}


class ThreeServers(GpuPlatform):
    device_counts = {"a": 2, "b": 2, "c": 2}  # noqa: RUF012 - it is never changed


@pytest.fixture(scope="module")
def running_cluster():
    with (
        contextlib.closing(ThreeServers(on_doubles(order="issued"))) as platform,
        contextlib.closing(Cluster(platform, link_timeout=15.0)) as cluster,
    ):
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    running_cluster.clear()


def on_rails(cluster, source, destinations, peer_access, **options):
    """Returns a scene between NICs that are so slow that even tiny tensors use all of them."""
    gpus = ("cuda:0", "cuda:1")
    links = {
        "networks": (Membership("ib", 1e3, nics=2),),
        "fabrics": (Fabric("nvlink", gpus, 1e9),),
    }
    nodes = cluster.topology(peer_access=peer_access).nodes
    topology = Topology(tuple(replace(node, **links) for node in nodes))
    return Scene(
        cluster, source, destinations, random_bits, topology, chunk_size=1 << 13, **options
    )


def hops_between_nodes(scene):
    return {
        (str(program.device), str(channel.peer))
        for program in scene.copy.programs
        for channel in program.channels
        if channel.outgoing and channel.peer.node != program.device.node
    }


def check_twice(cluster, scene):
    """Also checks that the second copy makes no communicator."""

    def made():
        return [each.counters()["communicators_made"] for each in scene.copy.workers.values()]

    scene.run_and_check()
    before = made()
    scene.run_and_check()
    assert made() == before


@pytest.mark.parametrize("peer_access", [True, False])
def test_row_shards_are_regrouped_and_passed_along_rails(cluster, peer_access):
    source = split(cluster, "trainer", "a0 a1", SHAPES, 0)
    replicas = [split(cluster, name, f"{name}0 {name}1", SHAPES, 1) for name in "bc"]
    scene = on_rails(cluster, source, replicas, peer_access, stores=(every_other, transposed))
    hops = hops_between_nodes(scene)
    assert all(sender[-1] == receiver[-1] for sender, receiver in hops)
    assert len({receiver for _, receiver in hops}) == 4
    check_twice(cluster, scene)


def test_idle_gpus_lend_their_nics_while_a_peer_reads_the_source(cluster):
    source = split(cluster, "trainer", "a0", SHAPES)
    replicas = [split(cluster, name, name, SHAPES) for name in ("a1", "b1", "c0")]
    scene = on_rails(cluster, source, replicas, True)
    assert {receiver for _, receiver in hops_between_nodes(scene)} == {
        f"{node}/cuda:{gpu}" for node in "bc" for gpu in (0, 1)
    }
    check_twice(cluster, scene)


def test_every_node_sends_and_receives_on_every_rail(cluster):
    everywhere = "a0 a1 b0 b1 c0 c1"
    rows, columns = (split(cluster, str(dim), everywhere, SHAPES, dim) for dim in (0, 1))
    scene = on_rails(cluster, rows, [columns], True)
    assert all(sender[-1] == receiver[-1] for sender, receiver in hops_between_nodes(scene))
    check_twice(cluster, scene)
