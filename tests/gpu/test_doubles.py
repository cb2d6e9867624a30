"""The doubles catch what they claim to. Nothing here tests the product."""

import ctypes
import os
import time

import numpy as np
import pytest

from rigs import doubles
from rigs.gpu.machines import on_doubles
from rigs.gpu.remote import Remote
from tensorway.backends.gpu.device.gpu import CudaDevice
from tensorway.backends.gpu.device.kernels import DeviceStream
from tensorway.backends.gpu.nccl.communicator import Communicator, NcclError, make_unique_id
from tensorway.backends.kernel.table import ROW
from tensorway.core.cluster.registers import RegisterSet
from tensorway.memory.cuda import DeviceBuffer
from tensorway.memory.cuda_driver import CudaError, call, event_completed, on_device, poll

FIRST, SECOND = doubles.uuid_of(0), doubles.uuid_of(1)
_kept = []  # freeing would wait for work that never ends


@pytest.fixture
def process():
    with Remote(on_doubles().environment) as remote:
        yield remote


def read_on_the_host():
    buffer = DeviceBuffer.allocate(FIRST, 8)
    ctypes.string_at(buffer.address, 8)


def test_the_host_cannot_read_device_memory(process):
    with pytest.raises(ChildProcessError):
        process.call(read_on_the_host)


def copy_past_the_end():
    gpu, buffer = CudaDevice(FIRST, RegisterSet(())), DeviceBuffer.allocate(FIRST, 64)
    row = np.zeros(1, ROW)
    row["source"], row["destination"], row["size"] = buffer.address, buffer.address + 33, 32
    row["source_itemsize"] = row["wire_itemsize"] = row["destination_itemsize"] = row["ndim"] = 1
    row["dims"][0, 0] = (32, 1, 1)
    stream = gpu.take_stream()
    table = gpu.upload(row, stream)
    gpu.copy.launch(stream.handle, DeviceStream(table.address, 1), 0, 32)
    gpu.finish(stream)


def test_a_kernel_cannot_leave_its_allocation(process):
    with pytest.raises(CudaError, match="ILLEGAL_ADDRESS"):
        process.call(copy_past_the_end)


def misuse_nccl():
    gpus = [CudaDevice(uuid, RegisterSet(())) for uuid in (FIRST, SECOND)]
    buffers = [DeviceBuffer.allocate(gpu.uuid, 64) for gpu in gpus]
    _kept.extend(buffers)
    ends, streams, unique_id = [Communicator(True), Communicator(False)], [], make_unique_id()
    for gpu, end in zip(gpus, ends, strict=True):
        gpu.bind()
        end.join(unique_id)
        streams.append(gpu.take_stream())

    def are_idle():
        idle = []
        for gpu, end in zip(gpus, ends, strict=True):
            gpu.bind()
            idle.append(end.is_idle())
        return all(idle)

    def post(side, size):
        gpus[side].bind()
        ends[side].post([(buffers[side].address, size)], streams[side].address)

    _kept.extend(ends)
    with pytest.raises(NcclError, match="INVALID_ARGUMENT"):
        post(1, 8)  # set-up is still in progress
    assert poll(are_idle, 30)
    post(0, 1)
    assert not poll(are_idle, 0.05), "the first operation must wait for the peer's"
    post(1, 1)
    assert poll(are_idle, 30)

    post(0, 16)
    assert poll(are_idle, 30)
    gpus[0].bind()
    sent = gpus[0].record(streams[0])
    time.sleep(0.05)
    assert not event_completed(sent), "a send must wait for its receive"
    post(1, 24)
    with pytest.raises(NcclError, match="INVALID_USAGE"):
        poll(lambda: are_idle() and False, 30)


def test_nccl_is_the_double_and_is_strict(process):
    process.call(misuse_nccl)
    assert process.call(doubles.counters)["sends"] == 1


def join_ends(gpus, second_end_has=()):
    ends, unique_id = [Communicator(True), Communicator(False)], make_unique_id()
    _kept.extend(ends)
    for gpu, end, variables in zip(gpus, ends, ((), second_end_has), strict=True):
        os.environ.update(variables)
        gpu.bind()
        end.join(unique_id)
    return ends


def settle(gpus, ends):
    def is_idle(gpu, end):
        gpu.bind()
        return end.is_idle()

    assert poll(lambda: all(list(map(is_idle, gpus, ends))), 30)


def join_unlike_ends(variables):
    gpus = [CudaDevice(uuid, RegisterSet(())) for uuid in (FIRST, SECOND)]
    settle(gpus, join_ends(gpus, variables))


@pytest.mark.parametrize("variable", ["TENSORWAY_DOUBLE_NCCL", "NCCL_BUFFSIZE"])
def test_ends_that_differ_cannot_connect(process, variable):
    with pytest.raises(NcclError, match="INVALID_USAGE"):
        process.call(join_unlike_ends, {variable: "22703"})


def send_on_two_communicators(is_implicit):
    gpus = [CudaDevice(uuid, RegisterSet(())) for uuid in (FIRST, SECOND)]
    buffers = [DeviceBuffer.allocate(gpu.uuid, 1) for gpu in gpus]
    _kept.extend(buffers)
    pairs = [join_ends(gpus) for _ in range(2)]
    os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] = str(int(is_implicit))

    def post(ends, sides):
        settle(gpus, ends)
        for side in sides:
            gpus[side].bind()
            ends[side].post([(buffers[side].address, 1)], gpus[side].take_stream().address)
        settle(gpus, ends)

    post(pairs[0], (0, 1))
    post(pairs[0], (0,))  # nothing receives it, so it never ends
    post(pairs[1], (0, 1))
    return poll(lambda: doubles.counters()["misuses"], 0.2 if is_implicit else 30)


@pytest.mark.parametrize("is_implicit", [False, True])
def test_communicators_of_one_gpu_need_an_order(process, is_implicit):
    assert process.call(send_on_two_communicators, is_implicit) != is_implicit


def queue_behind_a_slow_kernel():
    buffer = DeviceBuffer.allocate(FIRST, 4)
    with on_device(FIRST):
        stream = call("cuStreamCreate", 1)
        doubles.occupy(int(stream), 600)
        call("cuMemsetD8Async", buffer.address, 7, 4, stream)
    _kept.append(buffer)
    return buffer.read(0, 4).tolist()


def test_streams_are_asynchronous(process):
    assert process.call(queue_behind_a_slow_kernel) == [0, 0, 0, 0]
