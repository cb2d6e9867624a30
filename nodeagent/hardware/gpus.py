"""Finds this node's GPUs and the links between them, and builds a GPU worker's environment.

The agent calls it at start-up, and so does `tensorway doctor`. It asks NVML only, and must never
initialise CUDA.
"""

import contextlib
import ctypes
import ipaddress
import os
import socket
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import pynvml

from tensorway.backends.gpu.nccl.settings import version_text
from tensorway.core.cluster.topology import Device, Fabric, Membership, Node, TransportKind
from tensorway.core.errors import InputError
from tensorway.core.system.address import is_loopback
from tensorway.nodeagent.hardware.nics import Nic, find_nics, has_operator_chosen, operator_settings

_SWITCH = "switch"
# NVML's peer capabilities. Some releases of nvidia-ml-py define the first as a tuple by mistake.
_READ, _WRITE = 0, 1
# Bytes a second in each direction, for one lane of each PCIe generation.
_PCIE_LANE = {1: 0.25e9, 2: 0.5e9, 3: 0.985e9, 4: 1.969e9, 5: 3.938e9, 6: 7.563e9}
# For each value of NCCL_P2P_LEVEL, the greatest distance in the PCI tree that it allows.
_NO_PEERS, _ONLY_NVLINK = -2, -1
_P2P_LEVELS = {
    **dict.fromkeys(("LOC", "0"), _NO_PEERS),
    **dict.fromkeys(("NVL", "NVB", "C2C"), _ONLY_NVLINK),
    **dict.fromkeys(("PIX", "1"), pynvml.NVML_TOPOLOGY_SINGLE),
    **dict.fromkeys(("PXB", "2"), pynvml.NVML_TOPOLOGY_MULTIPLE),
    **dict.fromkeys(("PHB", "3"), pynvml.NVML_TOPOLOGY_NODE),
    **dict.fromkeys(("SYS", "4", "5"), pynvml.NVML_TOPOLOGY_SYSTEM),
}

# A worker depends on these settings, so they override any that the agent inherited.
_REQUIRED = {"CUDA_LAUNCH_BLOCKING": "0", "CUDA_DEVICE_MAX_CONNECTIONS": "32"}
# This suits a process with many communicators of two GPUs. The user may override it.
_PREFERRED = {"NCCL_RAS_ENABLE": "0"}


class DiscoveredGpu(NamedTuple):
    name: str  # cuda:N
    uuid: str  # GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx


class GpuDiscovery(NamedTuple):
    gpus: list[DiscoveredGpu]
    obstacles: list[str]  # reasons why some of the machine's GPUs may be missing


def find_gpus() -> list[DiscoveredGpu]:
    """The visible GPUs, in the order of CUDA_VISIBLE_DEVICES, or in PCI order if it is unset."""
    return discover_gpus().gpus


def discover_gpus() -> GpuDiscovery:
    in_mig_mode: dict[str, bool] = {}
    obstacles = []
    try:
        with _nvml():
            for index in range(pynvml.nvmlDeviceGetCount()):
                # A cgroup may deny some of the GPUs that the driver counts. CUDA skips those too.
                with contextlib.suppress(pynvml.NVMLError):
                    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                    in_mig_mode[pynvml.nvmlDeviceGetUUID(handle)] = _is_in_mig_mode(handle)
    except pynvml.NVMLError as error:
        obstacles.append(f"NVML says: {error}")
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = _visible(list(in_mig_mode), setting)
    if any(map(in_mig_mode.get, visible)) or "MIG-" in (setting or ""):
        obstacles.append("GPUs in MIG mode are not supported")
    whole = (uuid for uuid in visible if not in_mig_mode[uuid])
    return GpuDiscovery(
        [DiscoveredGpu(f"cuda:{number}", uuid) for number, uuid in enumerate(whole)], obstacles
    )


def _is_in_mig_mode(handle: Any) -> bool:
    """In MIG mode, CUDA knows the UUIDs of the GPU's instances, but not the GPU's own."""
    with contextlib.suppress(pynvml.NVMLError):  # most models have no such mode
        current, _pending = pynvml.nvmlDeviceGetMigMode(handle)
        return bool(current == pynvml.NVML_DEVICE_MIG_ENABLE)
    return False


def _visible(uuids: list[str], setting: str | None) -> list[str]:
    """Reads CUDA_VISIBLE_DEVICES as CUDA does.

    Each entry is an index or a prefix of a UUID, and the list ends at the first invalid entry.
    """
    if setting is None:
        return uuids
    chosen: list[str] = []
    for entry in map(str.strip, setting.split(",")):
        if entry.isascii() and entry.isdigit():
            matches = uuids[int(entry) : int(entry) + 1]
        else:
            matches = [uuid for uuid in uuids if entry and uuid.startswith(entry)]
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return chosen


def find_fabrics(gpus: Sequence[DiscoveredGpu]) -> tuple[Fabric, ...]:
    """The NVSwitch, each direct NVLink and the PCIe tree, at their nominal bandwidths."""
    if len(gpus) < 2:
        return ()
    with contextlib.suppress(pynvml.NVMLError), _nvml():
        handles = {gpu.name: pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid) for gpu in gpus}
        return (*_nvlink_fabrics(handles), _pcie_fabric(handles))
    return ()


def _nvlink_fabrics(handles: dict[str, Any]) -> Iterator[Fabric]:
    ends = {name: Counter(_link_ends(handle)) for name, handle in handles.items()}
    speed = {name: _nvlink_speed(handle) for name, handle in handles.items()}
    switched = tuple(name for name in handles if ends[name][_SWITCH])
    if len(switched) > 1:
        yield Fabric("nvswitch", switched, min(ends[n][_SWITCH] * speed[n] for n in switched))
    for one, other in combinations(handles, 2):
        if links := ends[one][_pci_address(pynvml.nvmlDeviceGetPciInfo(handles[other]))]:
            bandwidth = links * min(speed[one], speed[other])
            yield Fabric(f"nvlink {one} {other}", (one, other), bandwidth)


def _link_ends(handle: Any) -> Iterator[str]:
    """What each active NVLink leads to. NVML answers with an error for a link that is absent."""
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        with contextlib.suppress(pynvml.NVMLError):
            if pynvml.nvmlDeviceGetNvLinkState(handle, link) != pynvml.NVML_FEATURE_ENABLED:
                continue
            kind = pynvml.nvmlDeviceGetNvLinkRemoteDeviceType(handle, link)
            if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                yield _SWITCH
            else:
                yield _pci_address(pynvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, link))


def _pci_address(info: Any) -> str:
    return f"{info.domain:x}:{info.bus:x}:{info.device:x}"


def _nvlink_speed(handle: Any) -> float:
    """Bytes a second over one NVLink.

    It is inferred from the GPU's compute capability, because drivers number NVLink versions
    differently.
    """
    capability = tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle))
    if capability >= (10, 0):
        return 50e9
    if capability == (8, 6):
        return 14e9
    return 25e9 if capability >= (7, 0) else 20e9


def _pcie_fabric(handles: dict[str, Any]) -> Fabric:
    bandwidth = min(map(_pcie_speed, handles.values()))
    if not all(_has_peer_access(*pair) for pair in combinations(handles.values(), 2)):
        bandwidth /= 2  # The bytes cross PCIe twice, through host memory.
    return Fabric("pcie", tuple(handles), bandwidth)


def _pcie_speed(handle: Any) -> float:
    try:
        # Ask for the maximum, because an idle GPU drops to the first generation.
        generation = pynvml.nvmlDeviceGetMaxPcieLinkGeneration(handle)
        lanes = pynvml.nvmlDeviceGetMaxPcieLinkWidth(handle)
    except pynvml.NVMLError:
        generation = lanes = 0
    return _PCIE_LANE[min(generation or 3, max(_PCIE_LANE))] * (lanes or 16)


def find_peer_access(gpus: Sequence[DiscoveredGpu]) -> tuple[tuple[str, ...], ...]:
    """Groups of GPUs that can all read each other's memory, and that NCCL would let do so.

    NVML also reports access that returns wrong bytes, as it can through an IOMMU. NCCL's limit on
    the distance, and its settings, are how a machine is kept safe from that.
    """
    peers, farthest = {gpu.name: {gpu.name} for gpu in gpus}, _farthest_peer()
    if farthest == _NO_PEERS:
        return ()
    with contextlib.suppress(pynvml.NVMLError), _nvml():
        handles = {gpu.name: pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid) for gpu in gpus}
        linked = [set(fabric.devices) for fabric in _nvlink_fabrics(handles)]
        for one, other in combinations(handles, 2):
            ends = handles[one], handles[other]
            is_near = any({one, other} <= each for each in linked) or _distance(*ends) <= farthest
            if is_near and _can_read(*ends) and _can_read(*ends[::-1]):
                peers[one].add(other)
                peers[other].add(one)
    groups: list[set[str]] = []
    for name, own in peers.items():
        is_group = all(own <= peers[peer] for peer in own)
        groups += [own] if is_group else [{name, peer} for peer in peers if peer in own]
    ordered = (tuple(name for name in peers if name in group) for group in groups)
    return tuple(group for group in dict.fromkeys(ordered) if len(group) > 1)


def _farthest_peer() -> int:
    settings = operator_settings()
    if settings.get("NCCL_P2P_DISABLE") == "1":
        return _NO_PEERS
    return _P2P_LEVELS.get(settings.get("NCCL_P2P_LEVEL", ""), _P2P_LEVELS["PXB"])


def _distance(one: Any, other: Any) -> int:
    with contextlib.suppress(pynvml.NVMLError):
        return int(pynvml.nvmlDeviceGetTopologyCommonAncestor(one, other))
    return _P2P_LEVELS["SYS"]


def _can_read(one: Any, other: Any) -> bool:
    return _has_peer_access(one, other, _READ)


def _has_peer_access(one: Any, other: Any, capability: int = _WRITE) -> bool:
    with contextlib.suppress(pynvml.NVMLError):
        status = pynvml.nvmlDeviceGetP2PStatus(one, other, capability)
        return bool(status == pynvml.NVML_P2P_STATUS_OK)
    return False


def machine_nics() -> list[Nic]:
    """The NICs of all the machine's GPUs, visible or not.

    A NIC then has the same number on like machines, whichever of their GPUs an agent serves.
    """
    addresses = {}
    with contextlib.suppress(pynvml.NVMLError), _nvml():
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                info = pynvml.nvmlDeviceGetPciInfo(handle)
                address = f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}.0"
                addresses[pynvml.nvmlDeviceGetUUID(handle)] = address
    return find_nics(addresses)


def nccl_membership(node: Node) -> Membership | None:
    """The network on which the node's GPUs use NCCL, if any."""
    members = (m for m in node.networks if node.gpu_transport(m.network) is TransportKind.NCCL)
    return next(members, None)


def nccl_version() -> str:
    """The version of the NCCL that a worker will load, or "" if there is none.

    It finds the library as CuPy does. Importing CuPy itself would slow the agent's start.
    """
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        library = ctypes.CDLL(load_nvidia_dynamic_lib("nccl").abs_path)
    except (ImportError, OSError, RuntimeError):
        return ""  # the workers will fail to start, and say what to install
    code = ctypes.c_int()
    library.ncclGetVersion(ctypes.byref(code))
    return version_text(code.value)


@contextlib.contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def worker_environment(node: Node, device: Device, address: str) -> dict[str, str]:
    """The variables to add to a GPU worker's environment.

    `address` is this node's address on the network that NCCL uses. The worker itself sets the NCCL
    variables that must match its peers'.
    """
    others = [gpu.uuid for gpu in node.devices if gpu.is_gpu and gpu.uuid != device.uuid]
    # Make NCCL treat each agent as its own host. Otherwise it would refuse two agents that share a
    # GPU.
    preferred = _PREFERRED | {"NCCL_HOSTID": f"tensorway-{node.name}"}
    if found := _interface_of(address):
        name, family = found
        preferred |= {"NCCL_SOCKET_IFNAME": f"={name}", "NCCL_SOCKET_FAMILY": family.name}
    if is_loopback(address):
        preferred["NCCL_NET"] = "Socket"
    elif nic := _planned_nic(node, device):
        preferred["NCCL_IB_HCA"] = f"={','.join(nic.ports)}"
    return {
        **{name: os.environ.get(name) or value for name, value in preferred.items()},
        **_REQUIRED,
        # Its own GPU comes first, so that no thread makes a context on another by default.
        "CUDA_VISIBLE_DEVICES": ",".join([device.uuid, *others]),
    }


def _planned_nic(node: Node, device: Device) -> Nic | None:
    """The NIC that the planner has this GPU use. None leaves the choice to NCCL."""
    member, nics = nccl_membership(node), machine_nics()
    if member is None or member.nics != len(nics) or has_operator_chosen():
        return None
    return nics[node.gpu_nics(member)[device.name]]


class _InterfaceAddress(ctypes.Structure):
    """The start of `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def _interface_of(address: str) -> tuple[str, socket.AddressFamily] | None:
    """The name and address family of the network interface that has this address.

    Returns None if no interface has it, as behind a NAT. NCCL then chooses an interface itself.
    """
    try:
        found = socket.getaddrinfo(address, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot resolve this node's address {address!r}: {error}") from None
    wanted = [ipaddress.ip_address(str(entry[4][0]).partition("%")[0]) for entry in found]
    for name, family, packed in _interface_addresses():
        own = ipaddress.ip_address(packed)
        if any(ip == own or (ip.is_loopback and own.is_loopback) for ip in wanted):
            return name, family
    return None


def _interface_addresses() -> list[tuple[str, socket.AddressFamily, bytes]]:
    libc, first = ctypes.CDLL(None), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        return []
    # The offset and size of the address in a sockaddr.
    places: dict[int, tuple[int, int]] = {socket.AF_INET: (4, 4), socket.AF_INET6: (8, 16)}
    addresses, at = [], first.value
    while at:
        entry = _InterfaceAddress.from_address(at)
        family = entry.address and ctypes.c_ushort.from_address(entry.address).value
        if family in places:
            offset, size = places[family]
            packed = ctypes.string_at(entry.address + offset, size)
            addresses.append((os.fsdecode(entry.name), socket.AddressFamily(family), packed))
        at = entry.next
    libc.freeifaddrs(first)
    return addresses
