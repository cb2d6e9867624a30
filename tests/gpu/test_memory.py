"""What a user is told when GPU memory cannot be had."""

import sys

import numpy as np
import pytest

from rigs import doubles
from rigs.gpu.machines import REAL_UUIDS, on_doubles
from rigs.gpu.remote import Remote
from tensorway.core.errors import InputError, TensorwayError, WaitTimeoutError
from tensorway.memory import cuda
from tensorway.memory.cuda_driver import Event, driver, on_device

UUID = doubles.uuid_of(1)


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(TensorwayError, match=r"tensorway\[cuda13\]"):
        driver.__wrapped__()


@pytest.mark.skipif(bool(REAL_UUIDS), reason="this machine has a GPU")
def test_a_missing_driver_is_named():
    with pytest.raises(TensorwayError, match=r"NVIDIA driver|cannot start CUDA"):
        cuda.DeviceBuffer.allocate(UUID, 8)


def ask_for_the_impossible():
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES"):
        cuda.DeviceBuffer.allocate(doubles.uuid_of(5), 8)
    for size in (1 << 40, 1 << 70):
        with pytest.raises(TensorwayError, match="cannot allocate"):
            cuda.DeviceBuffer.allocate(UUID, size)
    with pytest.raises(InputError, match="not in a GPU's memory"):
        cuda.export(np.zeros(8).ctypes.data)
    with pytest.raises(InputError, match="outside"):
        cuda.DeviceBuffer.allocate(UUID, 8).write(1, np.zeros(8, np.uint8))
    with on_device(UUID):
        doubles.occupy(0, 0.5)
    with pytest.raises(WaitTimeoutError):
        Event(UUID, 0).wait(0)


def test_each_refusal_says_why():
    with Remote(on_doubles(gpus=2).environment) as client:
        client.call(ask_for_the_impossible)


def locate_with_faulty_bindings():
    bindings = driver()
    bindings.cuPointerGetAttribute = lambda *_: (0, 0)
    bindings.cuPointerGetAttributes = lambda count, *_: (0, [0] * count)
    buffer = cuda.DeviceBuffer.allocate(UUID, 8)
    return cuda.device_uuid(buffer.address)


def test_memory_is_located_under_bindings_that_put_it_all_on_device_0():
    """As cuda-bindings 13.2 and 13.3 do."""
    with Remote(on_doubles(gpus=2).environment) as client:
        assert client.call(locate_with_faulty_bindings) == UUID
