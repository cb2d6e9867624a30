"""Reads and writes the cluster file, which declares nodes, devices, registers and networks.

Daemons and commands call `load_cluster`. LocalCluster calls `dump_cluster` to give its daemons a
changed copy.
"""

import ipaddress
import os
import re
from dataclasses import replace
from typing import Any

import yaml

from tensorway.core.cluster.declared import Cluster
from tensorway.core.cluster.registers import DEFAULT_REGISTERS, RegisterSet, registers_for
from tensorway.core.cluster.topology import (
    DEFAULT_NETWORK,
    Device,
    Fabric,
    Membership,
    Node,
    Topology,
    TransportKind,
    Uplink,
)
from tensorway.core.errors import InputError
from tensorway.core.units import parse_bandwidth, parse_size
from tensorway.formats.config.value import YamlValue, suggestion
from tensorway.formats.config.yaml_file import read_yaml

_HOST_NAME = re.compile(r"(?![0-9.]+$)[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
# The keys that are true or false, with their defaults.
_UPLINK_FLAGS = {"encrypt": False, "compress": False}
_NETWORK_FLAGS = {"inbound": True, **_UPLINK_FLAGS}
_NETWORK_KEYS = ("bandwidth", "address", "transport", "nics", *_NETWORK_FLAGS)


def load_cluster(path: str | os.PathLike[str]) -> Cluster:
    fields = read_yaml(path).fields("registers", "uplinks", required=["nodes"])
    file_registers = _registers(fields.get("registers"), None)
    nodes, registers = [], {}
    for name, value in fields["nodes"].mapping().items():
        node, declared = _node(name, value, file_registers)
        nodes.append(node)
        if declared is not None:
            registers[name] = declared
    if not nodes:
        raise fields["nodes"].error("a cluster needs at least one node")
    networks = {member.network for node in nodes for member in node.networks}
    uplinks = _uplinks(fields["uplinks"], networks) if "uplinks" in fields else ()
    return Cluster(Topology(tuple(nodes), uplinks), registers)


def dump_cluster(cluster: Cluster) -> str:
    """Returns the text of a file that `load_cluster` would read as `cluster`."""
    declared = {name: list(registers.sizes) for name, registers in cluster.registers.items()}
    nodes = {
        node.name: {
            "devices": [device.name for device in node.devices],
            "registers": declared.get(node.name),
            "networks": {member.network: _dump_membership(member) for member in node.networks},
            "fabrics": {
                fabric.name: {
                    "devices": list(fabric.devices),
                    "bandwidth": _dump_bandwidth(fabric.bandwidth),
                }
                for fabric in node.fabrics
            },
        }
        for node in cluster.topology.nodes
    }
    uplinks = [
        {"between": list(uplink.between), "bandwidth": _dump_bandwidth(uplink.bandwidth)}
        | _dump_flags(uplink, _UPLINK_FLAGS)
        for uplink in cluster.topology.uplinks
    ]
    return yaml.safe_dump({"nodes": nodes, "uplinks": uplinks}, sort_keys=False)


def _node(
    name: str, value: YamlValue, file_registers: RegisterSet | None
) -> tuple[Node, RegisterSet | None]:
    """Returns the node, and the registers that it or the file declares for it, if any."""
    fields = value.fields("devices", "networks", "registers", "fabrics")
    _check_name(name, value, "node")
    registers = _registers(fields.get("registers"), file_registers)
    entries = fields["devices"].entries() if "devices" in fields else []
    devices = tuple(
        entry.parsed(lambda text: Device(text, registers_for(text, registers))) for entry in entries
    )
    networks = _memberships(fields["networks"]) if "networks" in fields else ()
    fabrics = _fabrics(fields["fabrics"], devices) if "fabrics" in fields else ()
    with value.locating_errors():
        return Node(name, devices, networks or (Membership(DEFAULT_NETWORK),), fabrics), registers


def _registers(value: YamlValue | None, inherited: RegisterSet | None) -> RegisterSet | None:
    if value is None:
        return inherited
    if value.is_list:
        sizes = tuple(entry.parsed(parse_size) for entry in value.entries())
        with value.locating_errors():
            return RegisterSet(sizes)
    fields, inherited = value.fields("count", "size"), inherited or DEFAULT_REGISTERS
    count = fields["count"].integer(least=0) if "count" in fields else len(inherited.sizes)
    size = max(inherited.sizes or DEFAULT_REGISTERS.sizes)
    if "size" in fields:
        size = fields["size"].parsed(parse_size)
    with value.locating_errors():
        return RegisterSet.uniform(count, size)


def _memberships(value: YamlValue) -> tuple[Membership, ...]:
    """Reads a node's `networks`, which is a mapping, or a list of names and mappings."""
    members: dict[str, Membership] = {}
    for entry in value.entries():
        if entry.is_mapping:
            found = [_membership(name, details) for name, details in entry.mapping().items()]
        elif re.search(r"[:\s]", entry.text()):
            raise entry.error(f"write networks like {{east: 25Gbit}}, not {entry.text()!r}")
        else:
            found = [Membership(entry.text())]
        for member in found:
            _check_name(member.network, entry, "network")
            if members.setdefault(member.network, member) is not member:
                raise entry.error(f"network {member.network!r} is listed twice")
    return tuple(members.values())


def _membership(network: str, value: YamlValue) -> Membership:
    if value.is_null:
        if ":" in network:
            raise value.error("put a space after the colon")
        return Membership(network)
    if not value.is_mapping:
        return Membership(network, _plain_bandwidth(network, value))
    fields = value.fields(*_NETWORK_KEYS)
    member = Membership(
        network,
        fields["bandwidth"].parsed(parse_bandwidth) if "bandwidth" in fields else None,
        _address(fields["address"]) if "address" in fields else None,
        _transport(fields["transport"]) if "transport" in fields else None,
        **_flags(value, _NETWORK_FLAGS),
    )
    if member.transport is TransportKind.NCCL and (member.encrypt or not member.inbound):
        cause = "encrypts nothing" if member.encrypt else "needs inbound connections"
        raise fields["transport"].error(f"NCCL {cause}: write tcp, or leave the transport out")
    if "nics" not in fields:
        return member
    nics = fields["nics"].integer(least=1)
    with fields["nics"].locating_errors():
        return replace(member, nics=nics)


def _plain_bandwidth(network: str, value: YamlValue) -> float:
    """Reads `wan: 1Gbit`. A network's key that is indented too little also arrives here."""
    try:
        return value.parsed(parse_bandwidth)
    except InputError:
        if network not in _NETWORK_KEYS:
            raise
        example = f"wan: {{bandwidth: 1Gbit, {network}: ...}}"
        raise value.error(f"this key belongs inside a network, as in {example}") from None


def _flags(owner: YamlValue, defaults: dict[str, bool]) -> dict[str, Any]:
    """Unlike other keys, a flag with no value is refused: a bare `encrypt` must not mean false."""
    return {key: value.flag() for key, value in owner.mapping().items() if key in defaults}


def _address(value: YamlValue) -> str:
    text = value.text()
    try:
        if not ipaddress.ip_address(text).is_unspecified:
            return text
    except ValueError:
        if _HOST_NAME.fullmatch(text):
            return text
    raise value.error(f"{text!r} is not an IP address or host name that peers can reach (no port)")


def _transport(value: YamlValue) -> TransportKind:
    if value.text().upper() not in TransportKind.__members__:
        raise value.error(f"unknown transport {value.text()!r}: write nccl or tcp")
    return TransportKind[value.text().upper()]


def _fabrics(value: YamlValue, devices: tuple[Device, ...]) -> tuple[Fabric, ...]:
    fabrics = []
    for name, details in value.mapping().items():
        fields = details.fields(required=["devices", "bandwidth"])
        members = tuple(entry.text() for entry in fields["devices"].entries())
        if len(members) < 2 or len({d.name for d in devices} & set(members)) < len(members):
            raise fields["devices"].error("list two or more of the node's own devices, once each")
        fabrics.append(Fabric(name, members, fields["bandwidth"].parsed(parse_bandwidth)))
    return tuple(fabrics)


def _uplinks(value: YamlValue, networks: set[str]) -> tuple[Uplink, ...]:
    uplinks: dict[frozenset[str], Uplink] = {}
    for entry in value.entries():
        fields = entry.fields(*_UPLINK_FLAGS, required=["between", "bandwidth"])
        between = fields["between"]
        ends = [end.text() for end in between.entries()]
        if len(ends) != 2 or ends[0] == ends[1]:
            raise between.error("an uplink joins two different networks, as in [east, west]")
        for end in ends:
            if end not in networks:
                advice = suggestion(end, sorted(networks), "networks")
                raise between.error(f"no node is on network {end!r}: {advice}")
        if frozenset(ends) in uplinks:
            raise between.error("these networks already have an uplink: give one their sum")
        bandwidth = fields["bandwidth"].parsed(parse_bandwidth)
        flags = _flags(entry, _UPLINK_FLAGS)
        uplinks[frozenset(ends)] = Uplink((ends[0], ends[1]), bandwidth, **flags)
    return tuple(uplinks.values())


def _check_name(name: str, value: YamlValue, what: str) -> None:
    if not name or name != name.strip() or not name.isprintable() or len(name) > 253:
        raise value.error(f"{name[:80]!r} is not a {what} name: use 1 to 253 printable characters")


def _dump_membership(member: Membership) -> dict[str, Any]:
    return {
        "bandwidth": member.bandwidth and _dump_bandwidth(member.bandwidth),
        "address": member.address,
        "transport": member.transport and member.transport.name.lower(),
        # A daemon of release 0.1.0 refuses these keys, so they are written only where they matter.
        **({"nics": member.nics} if member.nics else {}),
        **_dump_flags(member, _NETWORK_FLAGS),
    }


def _dump_flags(owner: Membership | Uplink, defaults: dict[str, bool]) -> dict[str, Any]:
    return {key: not default for key, default in defaults.items() if getattr(owner, key) != default}


def _dump_bandwidth(bandwidth: float) -> str:
    return f"{bandwidth!r}B/s"
