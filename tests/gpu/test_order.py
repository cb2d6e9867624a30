"""A client waits for its user's GPU work, and keeps alive the memory that a worker has mapped."""

import ctypes
import sys
import weakref
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

from rigs import doubles
from rigs.gpu.arrays import GpuArray
from rigs.gpu.machines import on_doubles
from rigs.gpu.remote import Remote
from tensorway.client.memory.arrays import view_of
from tensorway.client.memory.gpu_order import finish_queued_work, mark_queued_work, waiter_for
from tensorway.client.memory.segments import Segments
from tensorway.core.cluster.topology import Device
from tensorway.core.errors import InputError
from tensorway.core.tensors.memory_map import Segment
from tensorway.memory import cuda
from tensorway.memory.cuda_driver import is_idle, on_device

BUSY_SECONDS = 0.1


@pytest.fixture(scope="module")
def client():
    with Remote(on_doubles(gpus=1).environment) as remote:
        yield remote


def zeros():
    return GpuArray(np.zeros(64, np.uint8))


def occupy(array):
    with on_device(array.uuid):
        doubles.occupy(array.stream, BUSY_SECONDS)


def has_finished(array):
    with on_device(array.uuid):
        return is_idle(array.stream)


def wait_for_each_of_three():
    arrays = [zeros() for _ in range(3)]
    views = list(map(view_of, arrays))
    assert mark_queued_work(views) is None
    for array in arrays:
        occupy(array)
        finish_queued_work(views)
        assert has_finished(array)


def test_every_arrays_stream_is_waited_for_and_idle_ones_cost_no_event(client):
    client.call(wait_for_each_of_three)


def wait_for_both_libraries():
    class Tensor:
        device = "cuda:0"

    class CupyArray:
        device = SimpleNamespace(id=0)

    first, second = zeros(), zeros()
    of_torch = SimpleNamespace(current_stream=lambda _: SimpleNamespace(cuda_stream=first.stream))
    of_cupy = SimpleNamespace(get_current_stream=lambda _: SimpleNamespace(ptr=second.stream))
    views = [view_of(first)._replace(data=Tensor()), view_of(second)._replace(data=CupyArray())]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor, cuda=of_torch))
        patch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=CupyArray, cuda=of_cupy))
        for array in (first, second):
            occupy(array)
            finish_queued_work(views)
            assert has_finished(array)


def test_a_set_of_torch_and_cupy_arrays_waits_for_both_current_streams(client):
    client.call(wait_for_both_libraries)


def work_beside_a_capture():
    def query():
        return not library.double_check_capture()

    library, before = ctypes.CDLL(None), doubles.counters()["misuses"]
    with doubles.capturing():
        array = zeros()
        occupy(array)
        finish_queued_work([view_of(array)])
        waiter_for(SimpleNamespace(query=query))()
        del array
        assert doubles.counters()["misuses"] == before
        assert not query()  # the thread has its own mode back


def test_a_graph_that_another_thread_captures_is_not_spoilt(client):
    client.call(work_beside_a_capture)


def test_an_event_is_polled_until_it_completes_and_a_future_is_not_one():
    answers = [False, False, True]

    class CupyEvent:
        done = property(lambda _: answers.pop(0))

    waiter_for(CupyEvent())()
    assert not answers
    with pytest.raises(InputError, match="not Future"):
        waiter_for(Future())


def test_a_mapped_storage_outlives_its_tensors_hold_on_it(monkeypatch):
    import torch

    monkeypatch.setattr(cuda, "export", lambda address: (address, Segment(64, bytes(64))))
    monkeypatch.setattr(cuda, "allocation_id", lambda address: 1)
    weight = torch.nn.Parameter(torch.zeros(16))
    storage, segments = weakref.ref(weight.untyped_storage()), Segments(Device("cuda:0"))
    segments.describe([view_of(weight)._replace(on_gpu=True)])
    weight.data = torch.ones(16)
    assert storage() is not None
    del segments
    assert storage() is None
