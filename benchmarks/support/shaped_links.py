"""Clusters on rate-limited links, the model that they copy, and raw TCP's speed on those links."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from rigs import netns
from tensorway.core.cluster.topology import Device, Membership, Node, Topology

MBIT = 125_000
TENSORS, ROWS, COLUMNS = 24, 1024, 1024
MODEL_BYTES = TENSORS * ROWS * COLUMNS * 2

_RAW_RECEIVER = """
import socket, sys
with socket.create_server((sys.argv[1], 7500)) as server:
    print(flush=True)
    server.settimeout(30)
    connection, _ = server.accept()
    while connection.recv(1 << 20):
        pass
"""
_RAW_SENDER = """
import socket, sys, time
with socket.create_connection((sys.argv[1], 7500), 30) as connection:
    data, started = bytes(int(sys.argv[2])), time.perf_counter()
    connection.sendall(data)
    connection.shutdown(socket.SHUT_WR)
    connection.recv(1)
    print(len(data) / (time.perf_counter() - started))
"""


def node(name: str, **mbits: int) -> Node:
    members = tuple(Membership(network, speed * MBIT) for network, speed in mbits.items())
    return Node(name, (Device("cpu:0"), Device("cpu:1")), members)


@contextmanager
def running(topology: Topology) -> Iterator[netns.ShapedCluster]:
    with tempfile.TemporaryDirectory() as folder, netns.shaped_cluster(topology, folder) as cluster:
        yield cluster


def raw_speed(cluster: netns.ShapedCluster, sender: str, receiver: str, network: str) -> float:
    """Returns the bytes a second that one TCP connection carries."""
    spaces = cluster.namespaces
    address = spaces.address(receiver, network)
    listen = [*spaces.prefix(receiver), sys.executable, "-c", _RAW_RECEIVER, address]
    send = [*spaces.prefix(sender), sys.executable, "-c", _RAW_SENDER, address, str(MODEL_BYTES)]
    with subprocess.Popen(listen, stdout=subprocess.PIPE) as listener:
        assert listener.stdout is not None
        listener.stdout.readline()
        return float(subprocess.check_output(send, timeout=60))
