"""The CUDA driver, loaded on first use: checked calls, devices by UUID, contexts and events."""

import contextlib
import ctypes
import functools
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from uuid import UUID

from tensorway.core.errors import InputError, TensorwayError, WaitTimeoutError, listed

INSTALL_HINT = "install tensorway[cuda12] or tensorway[cuda13], whichever matches the driver"
DEFAULT_STREAM = 0
_NOT_READY = 600


class CudaError(TensorwayError):
    """A call to the driver failed, or there is no driver."""


@functools.cache
def driver() -> Any:
    """`cuda.bindings.driver`, initialised."""
    try:
        from cuda.bindings import driver as bindings
    except ImportError:
        raise CudaError(f"GPU memory needs the package cuda-bindings: {INSTALL_HINT}") from None
    try:
        (status,) = bindings.cuInit(0)
    except RuntimeError as error:
        raise CudaError(f"cannot load the NVIDIA driver: {error}") from None
    if status:
        raise CudaError(f"cannot start CUDA: {status.name}")
    return bindings


def call(name: str, *arguments: Any) -> Any:
    """Call the driver, and return its one result, or a tuple of several."""
    result = getattr(driver(), name)(*arguments)
    if result[0]:
        raise CudaError(f"{name} failed: {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


def pointer_attribute(name: str, pointer: int) -> int | None:
    """None if the driver does not know the address.

    Not through cuda-bindings, some of whose releases say that every address is on device 0.
    """
    attribute = getattr(driver().CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    value = ctypes.c_uint64()  # the driver fills as many of the low bytes as the attribute has
    arguments = ctypes.byref(value), int(attribute), ctypes.c_uint64(pointer)
    return None if _library().cuPointerGetAttribute(*arguments) else value.value


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def visible_uuids() -> tuple[str, ...]:
    """By this process's ordinals, and spelled as NVML spells them."""
    devices = (call("cuDeviceGet", ordinal) for ordinal in range(call("cuDeviceGetCount")))
    raw = [call("cuDeviceGetUuid", device) for device in devices]
    return tuple(f"GPU-{UUID(bytes=ctypes.string_at(uuid.getPtr(), 16))}" for uuid in raw)


def ordinal_of(uuid: str) -> int:
    if uuid not in visible_uuids():
        raise InputError(
            f"this process cannot see the GPU {uuid!r}, only {listed(visible_uuids())}: "
            "check CUDA_VISIBLE_DEVICES, and set CUDA_DEVICE_ORDER=PCI_BUS_ID if the GPUs differ"
        )
    return visible_uuids().index(uuid)


@functools.cache
def primary_context(uuid: str) -> Any:
    """The context that torch, CuPy and NCCL use too. It is kept for the life of the process."""
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal_of(uuid)))


@contextlib.contextmanager
def on_device(uuid: str) -> Iterator[None]:
    """Make a GPU current, then give the thread back the one that it had."""
    call("cuCtxPushCurrent", primary_context(uuid))
    try:
        with beside_captures():
            yield
    finally:
        call("cuCtxPopCurrent")


@contextlib.contextmanager
def beside_captures() -> Iterator[None]:
    """Without it, a query or a free spoils any CUDA graph that another thread is capturing."""
    relaxed = driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    former = call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", former)


def has_happened(event: Any) -> bool:
    return _is_ready(*driver().cuEventQuery(event))


def is_idle(stream: int) -> bool:
    return _is_ready(*driver().cuStreamQuery(stream))


def _is_ready(status: Any) -> bool:
    if status and status != _NOT_READY:
        raise CudaError(f"work on the GPU failed: {status.name}")
    return not status


def poll(ready: Callable[[], bool], timeout: float | None) -> bool:
    """Whether `ready` came true in time. CUDA's own waits have no deadline."""
    started = time.monotonic()
    while not ready():
        waited = time.monotonic() - started
        if timeout is not None and waited >= timeout:
            return False
        time.sleep(min(waited / 8, 0.002))
    return True


class Event:
    """The end of the work that a stream had been given when this was made."""

    def __init__(self, uuid: str, stream: int) -> None:
        self._uuid = uuid
        with on_device(uuid):
            self._event = call("cuEventCreate", driver().CUevent_flags.CU_EVENT_DISABLE_TIMING)
            release_with(self, uuid, "cuEventDestroy", self._event)
            call("cuEventRecord", self._event, stream)

    def wait(self, timeout: float | None) -> None:
        with on_device(self._uuid):
            if not poll(lambda: has_happened(self._event), timeout):
                raise WaitTimeoutError(f"work queued on the GPU did not end in {timeout:g} s")


def release_with(owner: object, uuid: str, function: str, handle: Any) -> None:
    """Give `handle` back to the driver when `owner` is collected. An exit frees it anyway."""
    weakref.finalize(owner, _release, uuid, function, handle).atexit = False


def _release(uuid: str, function: str, handle: Any) -> None:
    # A forked child, or a context that has failed, has nothing left to free.
    with contextlib.suppress(CudaError), on_device(uuid):
        call(function, handle)
