"""Checks the GPU driver, the CUDA libraries and each GPU, for `tensorway doctor`.

Each check gives a `Finding`: what it saw, and what the user should change if that is a problem.
"""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import StrEnum
from functools import partial
from importlib.metadata import version
from itertools import combinations
from typing import NamedTuple

from tensorway.backends.gpu.device.kernels import architecture_of, cubin_for
from tensorway.backends.gpu.nccl.communicator import RECOMMENDED_NCCL, load_nccl
from tensorway.backends.gpu.nccl.settings import max_communicators, version_text
from tensorway.core.cluster.registers import RegisterSet
from tensorway.core.errors import TensorwayError, listed
from tensorway.core.units import format_size, format_speed
from tensorway.memory.cuda_driver import call, driver, on_device, ordinal_of
from tensorway.nodeagent.hardware.expectations import rdma_obstacles
from tensorway.nodeagent.hardware.gpus import DiscoveredGpu, find_fabrics, machine_nics

# The GPU memory to leave free for NCCL communicators. It is an estimate for a few peers.
_HEADROOM = 1 << 30
# NCCL takes about this much of /dev/shm for each end of a communicator that crosses a network.
_SHARED_BYTES_PER_END = 34 << 20
_SHARED_FOLDER = "/dev/shm"
_EXPORT_VARIABLE = "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC"


class CheckState(StrEnum):
    OK = "ok"
    ABSENT = "absent"
    WARNING = "warning"
    FAILED = "failed"


class Finding(NamedTuple):
    name: str
    state: CheckState
    detail: str
    advice: str = ""


def explain_no_gpu(state: CheckState, obstacles: Sequence[str]) -> Finding:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        advice = f"CUDA_VISIBLE_DEVICES is {visible!r}: unset it if it hides the GPUs"
    else:
        advice = "if there is one, install NVIDIA's driver, or start the container with --gpus all"
    detail = ". ".join(["no GPU was found, so only cpu:N devices can be used", *obstacles])
    return Finding("GPUs", state, detail, advice)


def check_machine(
    gpus: Sequence[DiscoveredGpu], registers: Mapping[str, RegisterSet]
) -> Iterator[Finding]:
    yield (found := _run_check("driver", _check_driver))
    yield _run_check("CuPy and NCCL", _check_nccl)
    if found.state is CheckState.FAILED:
        return
    by_name = {gpu.name: gpu for gpu in gpus}
    for name, own in registers.items():
        if name in by_name:
            yield _run_check(name, partial(_check_gpu, by_name[name], own))
        else:
            detail = f"the cluster file lists it, but this machine has {listed(by_name)}"
            yield Finding(name, CheckState.FAILED, detail, "correct the node's devices")
    if used := [gpu for gpu in gpus if gpu.name in registers]:
        yield _run_check("copy kernel", partial(_check_kernel, used))
        yield _check_shared_memory(len(used))
        yield from _check_nics(used)
    if len(used) > 1:
        yield _run_check("peer access", partial(_check_peer_access, used))
    yield from _check_allocator()


def _run_check(name: str, check: Callable[[], tuple[CheckState, str, str]]) -> Finding:
    try:
        return Finding(name, *check())
    except TensorwayError as error:
        return Finding(name, CheckState.FAILED, str(error))


def _check_driver() -> tuple[CheckState, str, str]:
    major, minor = divmod(call("cuDriverGetVersion") // 10, 100)
    bindings = version("cuda-bindings")
    detail = f"CUDA {major}.{minor}, through cuda-bindings {bindings}"
    if major < 12:
        return CheckState.FAILED, detail, "upgrade the driver to one for CUDA 12 or later"
    if major < int(bindings.partition(".")[0]):
        return CheckState.FAILED, detail, f"install tensorway[cuda{major}], or upgrade the driver"
    return CheckState.OK, detail, ""


def _check_nccl() -> tuple[CheckState, str, str]:
    code = load_nccl().get_version()
    import cupy

    detail = f"CuPy {cupy.__version__}, NCCL {version_text(code)}"
    if int(cupy.__version__.partition(".")[0]) < 14:
        return CheckState.FAILED, detail, "upgrade CuPy to 14 or later"
    if code < RECOMMENDED_NCCL:
        advice = "upgrade NCCL to 2.27.3 or later, or losing a peer may also end this GPU's worker"
        return CheckState.WARNING, detail, advice
    return CheckState.OK, detail, ""


def _check_gpu(gpu: DiscoveredGpu, registers: RegisterSet) -> tuple[CheckState, str, str]:
    device = call("cuDeviceGet", ordinal_of(gpu.uuid))
    model = call("cuDeviceGetName", 96, device).partition(b"\0")[0].decode(errors="replace")
    mode = driver().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE
    if call("cuDeviceGetAttribute", mode, device):
        detail = f"{model} admits one process at most, and a worker must run beside its client"
        return CheckState.FAILED, detail, f"run nvidia-smi -i {gpu.uuid} -c DEFAULT"
    with on_device(gpu.uuid):
        free, _ = call("cuMemGetInfo")
    detail = f"{model}: {format_size(free)} free, {format_size(registers.total)} of registers"
    if free < registers.total:
        return CheckState.FAILED, detail, "free some memory, or declare smaller registers"
    if free < registers.total + _HEADROOM:
        return CheckState.WARNING, detail, f"leave {format_size(_HEADROOM)} more for communicators"
    return CheckState.OK, detail, ""


def _check_kernel(gpus: Sequence[DiscoveredGpu]) -> tuple[CheckState, str, str]:
    architectures = sorted({architecture_of(ordinal_of(gpu.uuid)) for gpu in gpus})
    for architecture in architectures:
        cubin_for(architecture)
    return CheckState.OK, f"NVRTC built it for {', '.join(architectures)}", ""


def _check_shared_memory(gpus: int) -> Finding:
    free = shutil.disk_usage(_SHARED_FOLDER).free if os.path.isdir(_SHARED_FOLDER) else 0
    ends, most = free // _SHARED_BYTES_PER_END, gpus * max_communicators()
    detail = f"{format_size(free)} free, which is room for about {ends:,} ends of communicators"
    if ends >= most:
        return Finding(_SHARED_FOLDER, CheckState.OK, detail)
    advice = (
        f"give it {format_size(most * _SHARED_BYTES_PER_END)}: "
        "start the container with --ipc=host or a larger --shm-size"
    )
    return Finding(_SHARED_FOLDER, CheckState.WARNING, detail, advice)


def _check_nics(gpus: Sequence[DiscoveredGpu]) -> Iterator[Finding]:
    nic_of = {uuid: nic for nic in machine_nics() for uuid in nic.gpus}
    found = [(gpu.name, nic_of[gpu.uuid]) for gpu in gpus if gpu.uuid in nic_of]
    if found:
        parts = (f"{name} {'+'.join(n.ports)} at {format_speed(n.bandwidth)}" for name, n in found)
        yield Finding("RDMA NICs", CheckState.OK, ", ".join(parts))
        for obstacle in rdma_obstacles([nic for _, nic in found]):
            yield Finding("RDMA", CheckState.WARNING, f"an agent cannot use them: {obstacle}")


def _check_peer_access(gpus: Sequence[DiscoveredGpu]) -> tuple[CheckState, str, str]:
    devices = {gpu.name: call("cuDeviceGet", ordinal_of(gpu.uuid)) for gpu in gpus}
    unconnected = [
        f"{one} and {other}"
        for one, other in combinations(devices, 2)
        if not call("cuDeviceCanAccessPeer", devices[one], devices[other])
    ]
    if unconnected:
        detail = f"none between {listed(unconnected)}, so NCCL goes through host memory"
        return (
            CheckState.WARNING,
            detail,
            "see nvidia-smi topo -p2p w; give containers a large /dev/shm",
        )
    links = (f"{fabric.name} at {format_speed(fabric.bandwidth)}" for fabric in find_fabrics(gpus))
    return CheckState.OK, f"between all {len(gpus)} GPUs: {', '.join(links)}", ""


def _check_allocator() -> Iterator[Finding]:
    remedies = {"backend:cudaMallocAsync": "remove that option"}
    if os.environ.get(_EXPORT_VARIABLE) == "0":
        remedies["expandable_segments:True"] = f"unset {_EXPORT_VARIABLE}"
    for variable in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        setting = os.environ.get(variable, "").replace(" ", "")
        for option, advice in remedies.items():
            if option in setting:
                detail = f"{variable} has {option}, so tensors are staged instead of mapped"
                yield Finding("torch's allocator", CheckState.WARNING, detail, advice)
