"""Strict stand-ins for libcuda, libnccl and libnvidia-ml, so the GPU code runs with no GPU.

The product's own Python, CuPy's NCCL binding, cuda-bindings and nvidia-ml-py run unchanged on top
of them, in any process started with `environment()`. Each C file says what it checks. Passing on
them is not a run on a GPU. With `dry=1` all work ends at once and moves nothing.
"""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
_KERNEL = (
    ROOT / "backends/gpu/device/kernels.cu",
    *(ROOT / f"backends/kernel/{name}.h" for name in ("pieces", "formats")),
)
_LIBRARIES = {
    "libcuda.so.1": ("driver.c", "streams.c", "memory.c", "vmm.c", "kernels.c"),
    "libnccl.so.2": ("nccl.c",),
    "libnvidia-ml.so.1": ("nvml.c",),
}
_COUNTERS = (
    "launches",
    "groups",
    "sends",
    "receives",
    "host_waits",
    "device_bytes",
    "pinned_bytes",
    "ipc_mappings",
    "communicators",
    "communicators_made",
    "uploads",
    "wide_accesses",
    "narrow_accesses",
    "misuses",
)


def environment(**settings):
    """Variables that put a process on the doubles. `gpus=2` sets TENSORWAY_DOUBLE_GPUS."""
    return {
        # Preloaded, because an installed NCCL wheel would win over a search path.
        "LD_PRELOAD": ":".join(str(_built() / name) for name in _LIBRARIES),
        "XDG_CACHE_HOME": str(_built()),  # for the compiled kernels
        **{f"TENSORWAY_DOUBLE_{name.upper()}": str(value) for name, value in settings.items()},
    }


def uuid_of(gpu):
    return f"GPU-{0xD0 + gpu:02x}010203-0405-0607-0809-0a0b0c0d0e00"


def are_loaded():
    return hasattr(ctypes.CDLL(None), "double_counters")


def counters():
    """Returns the doubles' counters in this process, which must be running on them."""
    values = (ctypes.c_long * len(_COUNTERS)).in_dll(ctypes.CDLL(None), "double_counters")
    return dict(zip(_COUNTERS, values, strict=True))


def occupy(stream, seconds):
    """Keeps a stream of the current context busy, as a user's slow kernel would."""
    status = ctypes.CDLL(None).double_occupy(ctypes.c_void_p(stream), ctypes.c_double(seconds))
    assert status == 0


@contextlib.contextmanager
def capturing():
    """Makes the doubles behave as if another thread were capturing a CUDA graph."""
    ctypes.CDLL(None).double_capture(1)
    try:
        yield
    finally:
        ctypes.CDLL(None).double_capture(0)


@functools.cache
def _built():
    sources = [*sorted(HERE.glob("*.[ch]")), *_KERNEL]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    folder = ROOT / "build" / f"doubles-{digest}"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name, files in _LIBRARIES.items():
            if not (folder / name).exists():
                _compile(folder, name, files)
    return folder


def _compile(folder, name, files):
    flags = [
        "-O2",
        "-g",
        "-Wall",
        "-Wno-unknown-pragmas",
        "-Wno-unused-value",
        "-fno-strict-aliasing",
        "-pthread",
    ]
    shared = [
        "-shared",
        "-fPIC",
        "-ftls-model=initial-exec",
        f"-Wl,-Bsymbolic-functions,-soname,{name}",
    ]
    includes = [f"-I{path.parent}" for path in _KERNEL]
    partial = folder / f"{name}.partial"
    compiler = os.environ.get("CC", "cc").split()
    sources = [HERE / file for file in files]
    subprocess.run(
        [*compiler, *flags, *shared, *includes, *sources, "-o", partial, "-ldl"], check=True
    )
    partial.rename(folder / name)
