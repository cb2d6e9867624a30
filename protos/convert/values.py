"""Errors, topologies and hints, to and from their messages."""

from tensorway.core.cluster.registers import RegisterSet
from tensorway.core.cluster.topology import (
    DEFAULT_MAX_COMMUNICATORS,
    Device,
    DeviceId,
    Fabric,
    Membership,
    Node,
    Topology,
    TransportKind,
    Uplink,
)
from tensorway.core.errors import (
    CancelledError,
    InputError,
    LinkError,
    TensorwayError,
    WaitTimeoutError,
)
from tensorway.core.plans.problem import Hints
from tensorway.protos import values_pb2 as pb

_ERRORS: dict[pb.Error.Kind, type[TensorwayError]] = {
    pb.Error.INPUT: InputError,
    pb.Error.TIMEOUT: WaitTimeoutError,
    pb.Error.CANCELLED: CancelledError,
}


def encode_error(error: BaseException) -> pb.Error:
    if isinstance(error, LinkError):
        return pb.Error(kind=pb.Error.LINK, message=str(error), node=error.node)
    kind = next((kind for kind, cls in _ERRORS.items() if isinstance(error, cls)), pb.Error.FAILED)
    text = str(error) if isinstance(error, TensorwayError) else f"{type(error).__name__}: {error}"
    return pb.Error(kind=kind, message=text.encode(errors="replace").decode())


def decode_error(message: pb.Error) -> TensorwayError:
    if message.kind == pb.Error.LINK:
        return LinkError(message.message, message.node)
    return _ERRORS.get(message.kind, TensorwayError)(message.message)


def encode_device_id(device: DeviceId) -> pb.DeviceId:
    return pb.DeviceId(node=device.node, name=device.name)


def decode_device_id(message: pb.DeviceId) -> DeviceId:
    return DeviceId(message.node, message.name)


def encode_node(node: Node) -> pb.Node:
    return pb.Node(
        name=node.name,
        devices=[
            pb.Device(name=d.name, registers=pb.RegisterSet(sizes=d.registers.sizes), uuid=d.uuid)
            for d in node.devices
        ],
        networks=[
            pb.Membership(
                network=m.network,
                bandwidth=m.bandwidth,
                address=m.address,
                transport=m.transport,
                nics=m.nics,
                nic_of=[pb.GpuNic(gpu=gpu, nic=nic) for gpu, nic in m.nic_of],
                outbound_only=not m.inbound,
                encrypt=m.encrypt,
                compress=m.compress,
            )
            for m in node.networks
        ],
        fabrics=[
            pb.Fabric(name=f.name, devices=f.devices, bandwidth=f.bandwidth) for f in node.fabrics
        ],
        nccl=node.nccl,
        peer_access=[pb.Names(names=group) for group in node.peer_access],
        max_communicators=node.max_communicators,
        no_tls=node.no_tls,
    )


def decode_node(message: pb.Node) -> Node:
    has_cap = message.HasField("max_communicators")
    return Node(
        message.name,
        tuple(
            Device(d.name, RegisterSet(tuple(d.registers.sizes)), d.uuid) for d in message.devices
        ),
        tuple(
            Membership(
                m.network,
                m.bandwidth or None,
                m.address or None,
                TransportKind(m.transport) if m.transport else None,
                nics=m.nics or None,
                nic_of=tuple((entry.gpu, entry.nic) for entry in m.nic_of),
                inbound=not m.outbound_only,
                encrypt=m.encrypt,
                compress=m.compress,
            )
            for m in message.networks
        ),
        tuple(Fabric(f.name, tuple(f.devices), f.bandwidth) for f in message.fabrics),
        message.nccl,
        tuple(tuple(group.names) for group in message.peer_access),
        message.max_communicators if has_cap else DEFAULT_MAX_COMMUNICATORS,
        message.no_tls,
    )


def encode_uplink(uplink: Uplink) -> pb.Uplink:
    return pb.Uplink(
        first=uplink.between[0],
        second=uplink.between[1],
        bandwidth=uplink.bandwidth,
        encrypt=uplink.encrypt,
        compress=uplink.compress,
    )


def decode_uplink(message: pb.Uplink) -> Uplink:
    return Uplink(
        (message.first, message.second), message.bandwidth, message.encrypt, message.compress
    )


def encode_topology(topology: Topology) -> pb.Topology:
    return pb.Topology(
        nodes=map(encode_node, topology.nodes), uplinks=map(encode_uplink, topology.uplinks)
    )


def decode_topology(message: pb.Topology) -> Topology:
    return Topology(
        tuple(map(decode_node, message.nodes)), tuple(map(decode_uplink, message.uplinks))
    )


def encode_hints(hints: Hints) -> pb.Hints:
    return pb.Hints(
        force_relays=hints.force_relays,
        forbid_relays=hints.forbid_relays,
        max_paths=hints.max_paths,
        chunk_size=hints.chunk_size,
        only_networks=hints.only_networks,
    )


def decode_hints(message: pb.Hints) -> Hints:
    return Hints(
        tuple(message.force_relays),
        tuple(message.forbid_relays),
        message.max_paths or None,
        message.chunk_size or None,
        tuple(message.only_networks),
    )
