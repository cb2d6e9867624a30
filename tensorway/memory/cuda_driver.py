"""A thin layer over the CUDA driver API, for the client and the GPU backend.

The driver is loaded on first use, so this module can be imported without a GPU. A failed call
raises `CudaError`. GPUs are named by UUID, because each process may number them differently.
"""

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
    """Import `cuda.bindings.driver`, initialise CUDA, and return the module."""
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
    """Return an attribute of the memory at `pointer`, or None if the driver does not know it.

    This calls libcuda directly, because some releases of cuda-bindings report device 0 for every
    address.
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
    """Return the UUIDs of the GPUs in this process's numbering, in NVML's format."""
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
    """Return the context that torch, CuPy and NCCL also use. It is never released."""
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal_of(uuid)))


@contextlib.contextmanager
def on_device(uuid: str) -> Iterator[None]:
    """Make a GPU current for this thread inside the block, and restore the previous one after."""
    call("cuCtxPushCurrent", primary_context(uuid))
    try:
        with relaxed_capture_mode():
            yield
    finally:
        call("cuCtxPopCurrent")


@contextlib.contextmanager
def relaxed_capture_mode() -> Iterator[None]:
    """Keep this thread's calls from invalidating a CUDA graph that another one is capturing.

    In the default mode, even querying an event or freeing memory would do that.
    """
    relaxed = driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    former = call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", former)


def event_completed(event: Any) -> bool:
    return _is_ready(*driver().cuEventQuery(event))


def is_idle(stream: int) -> bool:
    return _is_ready(*driver().cuStreamQuery(stream))


def _is_ready(status: Any) -> bool:
    if status and status != _NOT_READY:
        raise CudaError(f"work on the GPU failed: {status.name}")
    return not status


def poll(ready: Callable[[], bool], timeout: float | None) -> bool:
    """Wait until `ready()` is true, and return False if `timeout` passes first.

    CUDA's own waits have no timeout, so we poll instead.
    """
    started = time.monotonic()
    while not ready():
        waited = time.monotonic() - started
        if timeout is not None and waited >= timeout:
            return False
        time.sleep(min(waited / 8, 0.002))
    return True


class Event:
    """A CUDA event that completes when the work queued on `stream` so far has finished."""

    def __init__(self, uuid: str, stream: int) -> None:
        self._uuid = uuid
        with on_device(uuid):
            self._event = call("cuEventCreate", driver().CUevent_flags.CU_EVENT_DISABLE_TIMING)
            free_when_collected(self, uuid, "cuEventDestroy", self._event)
            call("cuEventRecord", self._event, stream)

    def wait(self, timeout: float | None) -> None:
        with on_device(self._uuid):
            if not poll(lambda: event_completed(self._event), timeout):
                raise WaitTimeoutError(f"work queued on the GPU did not end in {timeout:g} s")


def free_when_collected(owner: object, uuid: str, function: str, handle: Any) -> None:
    """Call the driver's `function` on `handle` when `owner` is collected, but not at exit."""
    weakref.finalize(owner, _release, uuid, function, handle).atexit = False


def _release(uuid: str, function: str, handle: Any) -> None:
    # A forked child, or a context that has failed, has nothing left to free.
    with contextlib.suppress(CudaError), on_device(uuid):
        call(function, handle)
