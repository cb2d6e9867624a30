"""Real agents behind real firewalls, some of whose hops are encrypted."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import tensorway as tw
from rigs import netns
from rigs.manual import blocks
from rigs.planner.builders import broadcast, crossings
from rigs.sets import WAIT, AttachedSet, weights
from tensorway.core.cluster.topology import Device, HopOptions, Membership, Node, Topology, Uplink
from tensorway.formats.config.cluster import load_cluster
from tensorway.launch.scratch import reserve_port
from tensorway.planner import plan_copy

SHAPES = ((700, 900), (5, 7))
PORTS = range(7460, 7470)


def node(name, *networks):
    return Node(name, (Device("cpu:0"),), networks)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """`hub` and `far` accept connections. Everything that crosses to the west is encrypted."""
    if reason := netns.unavailable():
        pytest.skip(reason)
    if not (shutil.which("nft") and shutil.which("openssl")):
        pytest.skip("a firewall needs nft, and certificates need openssl")
    east, closed = Membership("east"), Membership("east", inbound=False)
    nodes = (
        node("trainer", closed),
        node("hub", east),
        node("gateway", replace(closed, encrypt=True), Membership("south", inbound=False)),
        node("far", Membership("south")),
        node("replica", Membership("west", inbound=False)),
    )
    topology = Topology(nodes, (Uplink(("east", "west"), 1e9, encrypt=True),))
    options = {"tls": True, "agent_args": [f"--data-ports={PORTS[0]}-{PORTS[-1]}"]}
    with netns.shaped_cluster(topology, tmp_path_factory.mktemp("wan"), **options) as cluster:
        for name in ("trainer", "gateway", "replica"):
            cluster.namespaces.refuse_inbound(name)
        yield cluster


@pytest.fixture(scope="module")
def clients(cluster):
    clients = {each.name: tw.connect(cluster.socket(each.name)) for each in cluster.topology.nodes}
    yield clients
    for client in clients.values():
        client.close()


def hops(result):
    return {(hop.sender, hop.receiver) for hop in result.traffic}


@pytest.mark.parametrize(
    "route",
    [
        "trainer hub",
        "hub replica",
        "trainer hub replica",
        "trainer hub gateway far",
        "far gateway hub trainer",
    ],
)
def test_versions_pass_every_firewall(clients, route):
    first, *_, last = names = route.split()
    source = AttachedSet(clients[first], f"{first}-{last}-from", weights(0, SHAPES), ranks=2)
    replica = AttachedSet(clients[last], f"{first}-{last}-to", weights(0, SHAPES), 2, dim=1)
    for version in (1, 2, 3):
        source.write(version, weights(version, SHAPES))
        assert hops(replica.pull(source, verify=True)) == set(pairwise(names))
        replica.check(version, weights(version, SHAPES))


def test_repeated_page_copies_pass_a_firewall(clients):
    caches = {name: clients[name].empty((16, 64), np.int32) for name in ("hub", "replica")}
    caches["hub"][...] = np.arange(16)[:, None]
    for name, cache in caches.items():
        shard = tw.Shard(cache, cache.shape, (0, 0), ("page", "x"))
        clients[name].attach(f"{name}-cache", {"kv": shard}, versioned=False)
    client = clients["replica"]
    for page in range(4):
        sides = (
            client.tensors(f"{n}-cache").select(page=[page + 8 * (n == "hub")]) for n in caches
        )
        client.copy(*sides).wait(WAIT)
    assert caches["replica"][:5, 0].tolist() == [8, 9, 10, 11, 0]


def test_two_nodes_that_cannot_meet_are_named(clients):
    source = AttachedSet(clients["trainer"], "lonely", weights(1))
    replica = AttachedSet(clients["replica"], "apart", weights(0))
    source.write(1, weights(1))
    with pytest.raises(tw.InputError, match="node 'hub' is forbidden as a relay"):
        replica.pull(source, hints=tw.Hints(forbid_relays=["hub"]))
    assert not any(array.any() for array in replica.arrays[0].values())


def test_the_guides_cluster_is_routed_as_it_says(tmp_path):
    (file := tmp_path / "cluster.yaml").write_text(blocks("docs/datacentres.md", "yaml")[0])
    nodes = tuple(replace(n, devices=(Device("cpu:0"),)) for n in load_cluster(file).topology.nodes)
    plan = plan_copy(Topology(nodes), broadcast(["trainer"], ["serve-1"], 4096))
    assert set(crossings(plan)) == set(pairwise(["trainer", "gateway", "serve-0", "serve-1"]))
    (channel,) = (c for c in plan.nodes["gateway"].programs[0].channels if c.outgoing)
    assert channel.options == HopOptions.ENCRYPT | HopOptions.RECEIVER_DIALS


def test_probe_measures_only_the_pairs_that_can_meet(cluster):
    words = ["probe", "--size=64KiB", "--json", *cluster.tls_args[netns.CONTROL]]
    links = json.loads(cluster.run([sys.executable, "-m", "tensorway", *words]))["links"]
    pairs = {(link["from"], link["to"]) for link in links if link["measured"]}
    spokes = {("hub", "trainer"), ("hub", "gateway"), ("hub", "replica"), ("far", "gateway")}
    assert pairs == spokes | {pair[::-1] for pair in spokes}


def test_workers_listen_only_in_their_range_and_not_behind_a_firewall(cluster):
    def listening(name):
        command = [*cluster.namespaces.prefix(name), "ss", "-Hltn"]
        rows = subprocess.check_output(command, text=True, timeout=WAIT).splitlines()
        return {row.split()[3] for row in rows}

    own = f"127.0.0.1:{PORTS[0]}"
    assert listening("hub") == {own, f"{cluster.namespaces.address('hub', 'east')}:{PORTS[0]}"}
    assert listening("trainer") == {own}


@pytest.mark.parametrize(
    ("member", "flags", "cause"),
    [
        ({"encrypt": True}, [], "lacks --tls-cert, --tls-key, --tls-ca"),
        ({}, ["--data-ports=9-8"], "LOW-HIGH"),
    ],
)
def test_an_agent_names_what_it_lacks_before_it_starts(tmp_path, member, flags, cause):
    nodes = {"a": {"devices": ["cpu:0"], "networks": {"wan": member}}}
    (file := tmp_path / "cluster.yaml").write_text(json.dumps({"nodes": nodes}))
    with reserve_port("127.0.0.1") as nobody:
        words = ["agent", f"--coordinator=127.0.0.1:{nobody.getsockname()[1]}", "--name=a", *flags]
        command = [sys.executable, "-m", "tensorway", *words, f"--cluster={file}"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=WAIT)
    assert done.returncode == 2 and cause in done.stderr
