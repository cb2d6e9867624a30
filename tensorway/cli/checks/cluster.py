"""Checks that the GPU nodes of a running cluster suit each other, for `tensorway doctor`."""

from collections.abc import Callable, Iterator, Sequence

from tensorway.cli.checks.libraries import CheckState, Finding
from tensorway.core.cluster.topology import Node, Topology
from tensorway.core.errors import listed
from tensorway.nodeagent.hardware.gpus import nccl_membership


def check_cluster(topology: Topology, is_gpu_required: bool) -> Iterator[Finding]:
    nodes = [node for node in topology.nodes if any(device.is_gpu for device in node.devices)]
    if not nodes:
        state = CheckState.FAILED if is_gpu_required else CheckState.ABSENT
        yield Finding("GPUs", state, "no agent of this cluster has a GPU")
        return
    gpus = sum(device.is_gpu for node in nodes for device in node.devices)
    yield Finding("GPUs", CheckState.OK, f"{gpus:,}, on {listed(node.name for node in nodes)}")
    advice = "GPUs of nodes that differ use TCP: give every agent the same NCCL and Tensorway"
    yield _compare("NCCL versions", nodes, lambda node: node.nccl or "not reported", advice)
    advice = "bytes between nodes that differ may change rails: look for a port that is down"
    yield _compare("NICs for NCCL", nodes, _count_nics, advice)


def _compare(
    name: str, nodes: Sequence[Node], value_of: Callable[[Node], str], advice: str
) -> Finding:
    names: dict[str, list[str]] = {}
    for node in nodes:
        names.setdefault(value_of(node), []).append(node.name)
    if len(names) == 1:
        return Finding(name, CheckState.OK, f"{value_of(nodes[0])} on every node")
    detail = "; ".join(f"{value} on {listed(each)}" for value, each in sorted(names.items()))
    return Finding(name, CheckState.WARNING, detail, advice)


def _count_nics(node: Node) -> str:
    member = nccl_membership(node)
    return str(member.nic_count if member else 0)
