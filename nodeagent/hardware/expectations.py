"""Says so if an agent lacks the GPUs or the RDMA that its machine has, or that it was told to have.

A container that was started without them still works, but on the host or over TCP, and nothing else
would show why it is slow. `server` calls `check_hardware`, and `doctor` calls `rdma_obstacles`.
"""

import ctypes
import logging
import os
import re
import resource
from collections.abc import Iterator, Sequence
from pathlib import Path

from tensorway.core.cluster.topology import Node
from tensorway.core.errors import InputError, listed
from tensorway.core.system.address import LOOPBACK, is_loopback
from tensorway.core.units import format_size
from tensorway.nodeagent.config import AgentConfig
from tensorway.nodeagent.hardware import nics
from tensorway.nodeagent.hardware.gpus import discover_gpus, machine_nics, nccl_membership

log = logging.getLogger(__name__)

_VERBS_LIBRARY = "libibverbs.so.1"
_CAP_IPC_LOCK = 1 << 14
# The default limits are 64 KiB and 8 MiB, and one communicator's buffers are larger than either.
_LEAST_LOCKED_BYTES = 1 << 30


def check_hardware(node: Node, lists_devices: bool, config: AgentConfig) -> None:
    """Raises if something that the agent requires is missing, and otherwise only warns."""
    if not any(device.is_gpu for device in node.devices):
        message = f"node {node.name!r} has no GPU: {_why_no_gpu(lists_devices)}"
        if config.require_gpu or config.require_rdma:
            raise InputError(message)
        if not lists_devices and _was_meant_to_have_gpus():
            log.warning("%s", message)
        return
    member = nccl_membership(node)
    if member is None or is_loopback(member.address or LOOPBACK):
        obstacles, has_nics = ["none of its networks carries NCCL between machines"], False
    elif found := machine_nics():
        obstacles, has_nics = list(rdma_obstacles(found)), True
    else:
        obstacles, has_nics = ["no InfiniBand or RoCE port is active and allowed to NCCL"], False
    message = f"node {node.name!r} cannot use RDMA: {'; '.join(obstacles)}"
    if obstacles and config.require_rdma:
        raise InputError(message)
    if obstacles and has_nics:
        log.warning("%s", message)


def rdma_obstacles(found: Sequence[nics.Nic]) -> Iterator[str]:
    """Why NCCL could not use these NICs. A container sees them in sysfs even if it has none."""
    try:
        ctypes.CDLL(_VERBS_LIBRARY)
    except OSError:
        yield f"{_VERBS_LIBRARY} is missing, so install libibverbs1 and ibverbs-providers"
    cards = dict.fromkeys(port.partition(":")[0] for nic in found for port in nic.ports)
    if closed := [card for card in cards if not _can_open(card)]:
        yield f"it cannot open {listed(closed)}, so give its container /dev/infiniband"
    _, most = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if most != resource.RLIM_INFINITY and most < _LEAST_LOCKED_BYTES and not _may_lock_any_amount():
        yield f"it may lock only {format_size(most)} of memory, so lift the limit (ulimit -l)"


def _why_no_gpu(lists_devices: bool) -> str:
    if lists_devices:
        return "the cluster file lists none for it"
    reasons = discover_gpus().obstacles
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        reasons.append(f"CUDA_VISIBLE_DEVICES is {visible!r}")
    advice = "a container needs NVIDIA's runtime: --gpus all, or runtimeClassName in Kubernetes"
    return "; ".join([*reasons, advice])


def _was_meant_to_have_gpus() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    is_asked = os.environ.get("NVIDIA_VISIBLE_DEVICES", "") not in ("", "void", "none")
    # The kernel's driver lists its GPUs here even in a container that was given none.
    return is_asked or any(nics.ROOT.glob("proc/driver/nvidia/gpus/*"))


def _can_open(card: str) -> bool:
    files = nics.ROOT.glob(f"sys/class/infiniband/{card}/device/infiniband_verbs/uverbs*")
    paths = (nics.ROOT / "dev/infiniband" / file.name for file in files)
    return any(os.access(path, os.R_OK | os.W_OK) for path in paths)


def _may_lock_any_amount() -> bool:
    found = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    return bool(found and int(found[1], 16) & _CAP_IPC_LOCK)
