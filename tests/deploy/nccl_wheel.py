"""`make check-extras` runs this to see that CuPy loads the real NCCL. Other tests use doubles."""

import subprocess
import sys
from importlib.metadata import distributions

LOAD = "from tensorway.backends.gpu.nccl.communicator import *; print(load_nccl().get_version())"


def test_cupy_loads_the_installed_nccl():
    (wheel,) = [each for each in distributions() if "nccl" in each.name]
    major, minor, patch = map(int, wheel.version.split(".")[:3])
    loaded = subprocess.check_output([sys.executable, "-c", LOAD], timeout=60)
    assert int(loaded) == major * 10000 + minor * 100 + patch
