"""Builds the description of the node that an agent onboards: its devices, registers and addresses.

`server` calls it once at start-up. Whatever a cluster file declares wins over what is discovered.
"""

from dataclasses import replace

from tensorway.backends.gpu.nccl.settings import max_communicators
from tensorway.backends.tcp.tls import check_certificate, why_no_tls
from tensorway.core.cluster.registers import RegisterSet, registers_for
from tensorway.core.cluster.topology import Device, Node
from tensorway.core.errors import InputError, listed
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import LOOPBACK, is_loopback
from tensorway.nodeagent.config import AgentConfig
from tensorway.nodeagent.hardware.addresses import own_address, warn_if_loopback
from tensorway.nodeagent.hardware.gpus import (
    find_fabrics,
    find_gpus,
    find_peer_access,
    machine_nics,
    nccl_membership,
    nccl_version,
)
from tensorway.protos.convert.values import decode_node
from tensorway.protos.coordinator_pb2 import DescribeNodeResponse


def declared_node(
    config: AgentConfig, description: DescribeNodeResponse
) -> tuple[Node, RegisterSet | None]:
    """The node as the agent's own cluster file declares it, or else as the coordinator's does.

    Also returns the registers, if any are declared, for devices that the agent discovers itself.
    """
    if config.cluster is not None:
        return config.cluster.topology.node(config.name), config.cluster.registers.get(config.name)
    if description.HasField("node"):
        declared = (
            RegisterSet(tuple(description.registers.sizes))
            if description.HasField("registers")
            else None
        )
        return decode_node(description.node), declared
    return Node(config.name, ()), None


def with_devices(node: Node, registers: RegisterSet | None) -> Node:
    """Fills in the GPUs' UUIDs and fabrics, and what their workers will be able to do.

    A node that lists no devices gets all of its GPUs and one host device.
    """
    if node.devices and not any(device.is_gpu for device in node.devices):
        return node
    gpus = {gpu.name: gpu for gpu in find_gpus()}
    devices = node.devices or tuple(
        Device(name, registers_for(name, registers)) for name in (*gpus, "cpu:0")
    )
    for device in devices:
        if device.is_gpu and device.name not in gpus:
            found = listed(gpus) or "no GPU"
            raise InputError(
                f"node {node.name!r} lists {device.name}, but this machine has {found}"
            )
    used = [gpus[device.name] for device in devices if device.is_gpu]
    devices = tuple(replace(d, uuid=gpus[d.name].uuid) if d.is_gpu else d for d in devices)
    if not used:
        return replace(node, devices=devices)
    return replace(
        node,
        devices=devices,
        fabrics=node.fabrics or find_fabrics(used),
        nccl=nccl_version(),
        peer_access=find_peer_access(used),
        max_communicators=max_communicators(),
    )


def with_addresses(node: Node, config: AgentConfig, spans_machines: bool) -> Node:
    """Fills in the node's address on each network, and the NICs that its GPUs use."""
    networks = []
    for member in node.networks:
        address = member.address or config.address or own_address(config, spans_machines)
        if spans_machines:
            warn_if_loopback(address, member.network)
        config.access.check_listen(address, f"node {node.name!r}, on network {member.network!r},")
        networks.append(replace(member, address=address))
    return with_nics(replace(node, networks=tuple(networks)))


def with_certificate(node: Node, access: Credentials) -> Node:
    """Notes whether the node can encrypt. Refuses one that asks for encryption and cannot."""
    no_tls = why_no_tls(access)
    for member in (member for member in node.networks if member.encrypt):
        if no_tls:
            raise InputError(
                f"network {member.network!r} has encrypt: true, but node {node.name} {no_tls}"
            )
        if member.inbound and member.address:
            check_certificate(access, member.address)
    return replace(node, no_tls=no_tls)


def with_nics(node: Node) -> Node:
    """Gives each GPU its nearest NIC on the NCCL network, unless another count is declared."""
    member = nccl_membership(node)
    gpus = [device for device in node.devices if device.is_gpu]
    if not (member and gpus) or member.nic_of or is_loopback(member.address or LOOPBACK):
        return node
    nics = machine_nics()
    if not nics or member.nics not in (None, len(nics)):
        return node
    numbers = {uuid: number for number, nic in enumerate(nics) for uuid in nic.gpus}
    nic_of = tuple((gpu.name, numbers[gpu.uuid]) for gpu in gpus if gpu.uuid in numbers)
    found = replace(member, nics=len(nics), nic_of=nic_of)
    if member.nics is None and len(nics) > 1 and member.bandwidth:
        # Without `nics`, the declared bandwidth may be the sum of all the node's NICs.
        slowest = min(nic.bandwidth or member.bandwidth for nic in nics)
        found = replace(found, bandwidth=min(member.bandwidth, slowest))
    return replace(node, networks=tuple(found if m is member else m for m in node.networks))
