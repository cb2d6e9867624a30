"""Nodes, their devices, and the networks between them.

The coordinator builds a `Topology` from the cluster file and from what agents report, and the
planner routes over it. All bandwidths are in bytes per second.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum, IntFlag
from functools import cached_property
from typing import NamedTuple

from tensorway.core.cluster.registers import DEFAULT_REGISTERS, RegisterSet
from tensorway.core.errors import InputError, listed
from tensorway.core.limits import check_limit

DEFAULT_NETWORK = "default"
# The planner assumes 10 Gbit/s for a NIC whose bandwidth is not declared.
DEFAULT_BANDWIDTH = 1.25e9
# How many NCCL communicators one GPU keeps open, unless its agent reports another cap.
DEFAULT_MAX_COMMUNICATORS = 32
MAX_NICS = 64

_DEVICE_NAME = re.compile(r"(cpu|cuda):(0|[1-9][0-9]{0,3})")


class TransportKind(IntEnum):
    TCP = 1
    NCCL = 2


class HopOptions(IntFlag):
    """What the cluster file asks of a hop between two nodes. The numbers are part of a plan."""

    NONE = 0
    ENCRYPT = 1
    RECEIVER_DIALS = 2  # The receiver accepts no connections, so it makes this one.
    COMPRESS = 4
    SENDER_IS_CLOSED = 8  # The sender accepts no connections.

    @property
    def is_restricted(self) -> bool:
        """Whether the hop rules out NCCL, which encrypts nothing and dials in both directions."""
        return bool(self & ~HopOptions.COMPRESS)


class DeviceId(NamedTuple):
    node: str
    name: str

    @property
    def is_gpu(self) -> bool:
        return self.name.startswith("cuda")

    def __str__(self) -> str:
        return f"{self.node}/{self.name}"


@dataclass(frozen=True)
class Device:
    """A device named `cpu:N` or `cuda:N`, in its agent's numbering.

    A client may number GPUs differently, so it finds its GPU by `uuid`.
    """

    name: str
    registers: RegisterSet = DEFAULT_REGISTERS
    uuid: str = ""

    def __post_init__(self) -> None:
        if not _DEVICE_NAME.fullmatch(self.name):
            raise InputError(f"unknown device {self.name!r}: write cpu:N or cuda:N")

    @property
    def is_gpu(self) -> bool:
        return self.name.startswith("cuda")


@dataclass(frozen=True)
class Membership:
    """A node's NICs on one network.

    There are `nics` of them, and each has `bandwidth` in each direction. None means undeclared.
    They are dealt to the node's GPUs in order, except where `nic_of` gives a GPU's NIC.
    """

    network: str
    bandwidth: float | None = None
    address: str | None = None
    transport: TransportKind | None = None
    nics: int | None = None
    nic_of: tuple[tuple[str, int], ...] = ()  # pairs of a GPU's name and its NIC, counted from 0
    inbound: bool = True  # False if the node only dials out on this network
    encrypt: bool = False
    compress: bool = False

    def __post_init__(self) -> None:
        if self.nic_count < 1:
            raise InputError(f"network {self.network!r} needs at least one NIC, not {self.nics}")
        check_limit("MAX_NICS", MAX_NICS, self.nic_count, f"NICs on network {self.network!r}")
        for gpu, nic in self.nic_of:
            if not 0 <= nic < self.nic_count:
                raise InputError(
                    f"{gpu} cannot use NIC {nic} of network {self.network!r}: "
                    f"its NICs are 0 to {self.nic_count - 1}"
                )

    @property
    def nic_count(self) -> int:
        """The number of NICs to plan for, which is one if none was declared or found."""
        return 1 if self.nics is None else self.nics


@dataclass(frozen=True)
class Fabric:
    """A link inside a node, on which each of `devices` sends and receives at `bandwidth`.

    An NVSwitch or a PCIe tree is one fabric. A direct NVLink is a fabric of two devices.
    """

    name: str
    devices: tuple[str, ...]
    bandwidth: float


@dataclass(frozen=True)
class Node:
    """One machine. Only its agent knows the last four fields, and one of 0.1.0 reports none."""

    name: str
    devices: tuple[Device, ...]
    networks: tuple[Membership, ...] = (Membership(DEFAULT_NETWORK),)
    fabrics: tuple[Fabric, ...] = ()
    nccl: str = ""  # the version of NCCL that its workers load
    # Groups of GPUs whose workers can read each other's mapped memory. Groups may overlap.
    peer_access: tuple[tuple[str, ...], ...] = ()
    max_communicators: int = DEFAULT_MAX_COMMUNICATORS  # for each GPU
    no_tls: str = ""  # why it cannot encrypt a hop, as the end of a sentence; empty if it can

    def __post_init__(self) -> None:
        if not self.name or "/" in self.name:
            raise InputError(f"{self.name!r} is not a node name: it needs text, and no '/'")
        names = [device.name for device in self.devices]
        if len(set(names)) < len(names):
            raise InputError(f"node {self.name!r} lists a device twice: {listed(names)}")

    def device(self, name: str) -> Device:
        for device in self.devices:
            if device.name == name:
                return device
        known = listed(device.name for device in self.devices) or "none"
        raise InputError(f"unknown device '{self.name}/{name}': node {self.name!r} has {known}")

    def membership(self, network: str) -> Membership:
        return next(member for member in self.networks if member.network == network)

    def gpu_nics(self, member: Membership) -> dict[str, int]:
        """Return which of the NICs of `member` each GPU uses for NCCL.

        With fewer NICs than GPUs, neighbouring GPUs share one: 8 GPUs use 2 NICs as 0-3 and 4-7.
        """
        gpus = [device.name for device in self.devices if device.is_gpu]
        given, count = dict(member.nic_of), member.nic_count
        return {gpu: given.get(gpu, n * count // len(gpus)) for n, gpu in enumerate(gpus)}

    def has_peer_access(self, first: str, second: str) -> bool:
        return any(first in group and second in group for group in self.peer_access)

    def on_paper(self) -> "Node":
        """Return this node as it is planned with no agent: GPUs on a fabric have peer access."""
        groups = (
            tuple(name for name in fabric.devices if self.device(name).is_gpu)
            for fabric in self.fabrics
        )
        return replace(self, peer_access=tuple(group for group in groups if len(group) > 1))

    def gpu_transport(self, network: str) -> TransportKind:
        """Return the transport that this node's GPUs use on `network`.

        NCCL binds only one address in each process. So unless transports are declared, the node's
        first network uses NCCL and the others use TCP.
        """
        membership = self.membership(network)
        if membership.encrypt or not membership.inbound:
            return TransportKind.TCP
        if membership.transport is not None:
            return membership.transport
        chosen = any(member.transport is TransportKind.NCCL for member in self.networks)
        return (
            TransportKind.NCCL
            if membership is self.networks[0] and not chosen
            else TransportKind.TCP
        )


@dataclass(frozen=True)
class Uplink:
    """Joins two networks. All traffic that crosses it shares `bandwidth`, in each direction."""

    between: tuple[str, str]
    bandwidth: float
    encrypt: bool = False
    compress: bool = False

    def with_options_of(self, others: Iterable["Uplink"]) -> "Uplink":
        """Adds what other files ask of the uplink between the same networks."""
        same = [self, *(other for other in others if set(other.between) == set(self.between))]
        return replace(
            self,
            encrypt=any(each.encrypt for each in same),
            compress=any(each.compress for each in same),
        )


@dataclass(frozen=True)
class Topology:
    nodes: tuple[Node, ...]
    uplinks: tuple[Uplink, ...] = ()

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    def node(self, name: str) -> Node:
        if not isinstance(name, str) or name not in self.by_name:
            known = listed(self.by_name) or "none"
            raise InputError(f"unknown node {name!r}: the nodes are {known}")
        return self.by_name[name]

    def device(self, device: DeviceId) -> Device:
        return self.node(device.node).device(device.name)

    def hop_options(self, sender: Membership, receiver: Membership) -> HopOptions:
        """A hop is encrypted or compressed if either end asks for that, or its uplink does."""
        networks = {sender.network, receiver.network}
        askers: list[Membership | Uplink] = [sender, receiver]
        askers += (uplink for uplink in self.uplinks if set(uplink.between) == networks)
        return HopOptions(
            HopOptions.ENCRYPT * any(each.encrypt for each in askers)
            | HopOptions.COMPRESS * any(each.compress for each in askers)
            | HopOptions.RECEIVER_DIALS * (not receiver.inbound)
            | HopOptions.SENDER_IS_CLOSED * (not sender.inbound)
        )
