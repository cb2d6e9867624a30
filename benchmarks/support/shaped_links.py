"""Clusters on rate-limited links, the model that they copy, and raw TCP's speed on those links."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise

from benchmarks.support.timing import Timer
from rigs import netns
from rigs.wan import raw_chain
from tensorway.core.cluster.topology import Device, Membership, Node, Topology

MBIT = 125_000
TENSORS, ROWS, COLUMNS = 24, 1024, 1024
MODEL_BYTES = TENSORS * ROWS * COLUMNS * 2


def node(name: str, **mbits: int) -> Node:
    members = tuple(Membership(network, speed * MBIT) for network, speed in mbits.items())
    return Node(name, (Device("cpu:0"), Device("cpu:1")), members)


@contextmanager
def running(topology: Topology, **options: object) -> Iterator[netns.ShapedCluster]:
    with (
        tempfile.TemporaryDirectory() as folder,
        netns.shaped_cluster(topology, folder, **options) as cluster,
    ):
        yield cluster


@contextmanager
def raw_link(
    cluster: netns.ShapedCluster, nodes: Sequence[str], network: str, size: int = MODEL_BYTES
) -> Iterator[Timer]:
    """Yields a timer for `size` bytes along a chain of nodes, on connections that stay open."""
    spaces = cluster.namespaces
    addresses = ["-", *(spaces.address(name, network) for name in nodes[1:]), "-"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        for name, ends in reversed(list(zip(nodes, pairwise(addresses), strict=True))):
            command = [*spaces.prefix(name), sys.executable, raw_chain.__file__, str(size), *ends]
            process = stack.enter_context(subprocess.Popen(command, **pipes))
            stack.callback(process.kill)
            process.stdout.readline()

        def timer() -> float:
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield timer


def raw_speed(cluster: netns.ShapedCluster, sender: str, receiver: str, network: str) -> float:
    """Returns the bytes a second that one TCP connection carries."""
    with raw_link(cluster, [sender, receiver], network) as timer:
        return MODEL_BYTES / timer()
