"""Compiles kernels.cu with NVRTC, caches the result on disk, and launches the kernels."""

import contextlib
import ctypes
import os
import struct
from pathlib import Path
from typing import Any, NamedTuple

from tensorway.backends.kernel.table import HEADERS
from tensorway.core.tensors.layout import digest_of
from tensorway.memory.cuda_driver import INSTALL_HINT, CudaError, call, driver

SOURCE = Path(__file__).with_name("kernels.cu")

_TILE = 8192  # bytes of the stream for each warp
_THREADS = 128
_DIGEST_BYTES = len(digest_of())
_BLOCK_BYTES = _TILE * _THREADS // 32
# The layout of a `tw_copy_launch`. A `tw_checksum_launch` is the same without the last field.
_LAUNCH = struct.Struct("10q")


class DeviceStream(NamedTuple):
    """A `tw_stream`: the device addresses of a table and of one run's pages.

    "Stream" here means a flow's stream of bytes, and not a CUDA stream.
    """

    rows: int
    row_count: int
    pages: int = 1
    paged_dims: int = 0
    source_pages: int = 0
    destination_pages: int = 0


class CompiledKernels(NamedTuple):
    cubin: bytes
    log: str


def compile_kernels(architecture: str, *options: str) -> CompiledKernels:
    """Compiles for an architecture such as "sm_90".

    The result is a cubin, because PTX would not load on a driver that is older than NVRTC.
    """
    try:
        from cuda.bindings import nvrtc

        texts, names = [h.read_bytes() for h in HEADERS], [h.name.encode() for h in HEADERS]
        status, program = nvrtc.nvrtcCreateProgram(
            SOURCE.read_bytes(), SOURCE.name.encode(), len(HEADERS), texts, names
        )
    except (ImportError, RuntimeError) as error:
        raise CudaError(f"cannot load NVRTC ({error}): {INSTALL_HINT}") from None
    if status:
        raise CudaError(f"NVRTC cannot start: {status.name}")
    try:
        flags = [flag.encode() for flag in (f"--gpu-architecture={architecture}", *options)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        raw_log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise CudaError(f"NVRTC cannot build the copy kernel for {architecture}: {log.strip()}")
        return CompiledKernels(_fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cubin_for(architecture: str) -> bytes:
    """Returns the compiled kernels. Compiling takes seconds, so they are cached for each user.

    A cached file starts with a digest of the rest, so a damaged one is compiled again.
    """
    # The CUDA versions are part of the key. A cubin from packages that do not suit the driver fails
    # to load, and must not be reused after they are replaced.
    versions = f"{call('cuDriverGetVersion')} {driver().CUDA_VERSION}".encode()
    key = digest_of(*(file.read_bytes() for file in (SOURCE, *HEADERS)), versions).hex()
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = Path(cache, "tensorway", f"kernels-{architecture}-{key}")
    with contextlib.suppress(OSError):
        saved = path.read_bytes()
        if digest_of(saved[_DIGEST_BYTES:]) == saved[:_DIGEST_BYTES]:
            return saved[_DIGEST_BYTES:]
    cubin = compile_kernels(architecture).cubin
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(digest_of(cubin) + cubin)
    return cubin


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    status, size = get_size(program)
    buffer = bytearray(size or 0)
    if status := status or get(program, buffer)[0]:
        raise CudaError(f"NVRTC failed: {status.name}")
    return bytes(buffer)


def architecture_of(ordinal: int) -> str:
    names, device = driver().CUdevice_attribute, call("cuDeviceGet", ordinal)
    major = call("cuDeviceGetAttribute", names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = call("cuDeviceGetAttribute", names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    return f"sm_{major}{minor}"


class CudaKernel:
    """A loaded kernel.

    Launches share one argument buffer, so only one thread may launch at a time.
    """

    def __init__(self, module: Any, name: str) -> None:
        self._function = call("cuModuleGetFunction", module, name.encode())
        self._argument = ctypes.create_string_buffer(_LAUNCH.size)
        self._arguments = ctypes.c_void_p(ctypes.addressof(self._argument))
        self._arguments_address = ctypes.addressof(self._arguments)
        self._launch = driver().cuLaunchKernel

    def launch(
        self, on: Any, table: DeviceStream, start: int, stop: int, first: int = 0, second: int = 0
    ) -> None:
        """`first` and `second` are the fields that follow `stop` in the kernel's launch struct."""
        _LAUNCH.pack_into(self._argument, 0, *table, start, stop, first, second)
        blocks = (stop - start + _BLOCK_BYTES - 1) // _BLOCK_BYTES or 1
        (status,) = self._launch(
            self._function, blocks, 1, 1, _THREADS, 1, 1, 0, on, self._arguments_address, 0
        )
        if status:
            raise CudaError(f"cuLaunchKernel failed: {status.name}")
