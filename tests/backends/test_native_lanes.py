"""Lanes that run in the copy kernel: how little Python they need, and their connections."""

import socket

import pytest

from rigs.conformance.harness import Cluster, HostPlatform, Scene
from rigs.conformance.scenes import until
from rigs.conformance.tensors import random_bits, split
from tensorway.backends.tcp.dialer import Dialer
from tensorway.backends.tcp.lane import TcpLane
from tensorway.backends.tcp.listener import DataListener


@pytest.fixture
def cluster():
    cluster = Cluster(HostPlatform())
    yield cluster
    cluster.close()


def reshard(cluster, topology, **hints):
    shapes = {"w": (500, 600), "v": (77, 1000)}
    source = split(cluster, "from", "a0 a1", shapes, 0)
    replicas = [split(cluster, "to", "b0 b1", shapes, 1), split(cluster, "too", "d0", shapes)]
    return Scene(cluster, source, replicas, random_bits, topology, **hints)


def test_python_does_not_run_for_each_chunk(cluster, monkeypatch):
    ticks, tick = [], TcpLane.tick
    monkeypatch.setattr(TcpLane, "tick", lambda *arguments: ticks.append(1) or tick(*arguments))
    topology = cluster.topology(a="east", c="east west", b="west", d="west")
    traffic = reshard(cluster, topology, chunk_size=512).run_and_check().traffic()
    assert ("a", "c") in traffic
    assert 0 < len(ticks) < sum(traffic.values()) // 512 // 20


@pytest.mark.parametrize("rows", [4, 4000])
def test_chunks_sent_into_a_dead_pooled_connection_are_sent_again(cluster, monkeypatch, rows):
    kept, keep = [], DataListener.keep
    monkeypatch.setattr(DataListener, "keep", lambda *both: kept.append(both[1]) or keep(*both))
    monkeypatch.setattr(Dialer, "sweep", lambda self: None)
    shapes = {"w": (rows, 300)}
    sets = split(cluster, "from", "a0", shapes), [split(cluster, "to", "b0", shapes)]
    scene = Scene(cluster, *sets, random_bits, cluster.topology())
    size = scene.run_and_check().traffic()["a", "b"]
    dead = kept[0]
    dead.shutdown(socket.SHUT_RDWR)
    until(lambda: dead.fileno() < 0)
    for rank in scene.destinations:
        rank.fill()
    taken, open_at_once = [], Dialer.open_at_once

    def noting(*arguments):
        taken.append(open_at_once(*arguments))
        return taken[-1]

    monkeypatch.setattr(Dialer, "open_at_once", noting)
    assert scene.run_and_check().traffic() == {("a", "b"): size}
    assert len(taken) == 1 and taken[0] is not None and kept[-1] is not dead
