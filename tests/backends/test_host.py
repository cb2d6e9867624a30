"""What the host backend promises beyond the conformance suite."""

import json
import os
import threading
from pathlib import Path

import numpy as np
import pytest

from rigs.conformance.harness import Cluster, HostPlatform, Scene
from rigs.conformance.tensors import random_bits, split
from tensorway.backends.host.memory import MappedSegments
from tensorway.backends.interface import Lease
from tensorway.core.cluster.registers import Slot
from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_DIMS
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.memory_map import MemoryMap, Segment
from tensorway.memory.memfd import SharedBuffer
from tensorway.telemetry import tracing

GATEWAY = {"a": "east", "c": "east west", "b": "west"}


@pytest.fixture
def lease():
    return Lease()


@pytest.fixture
def cluster(lease):
    cluster = Cluster(HostPlatform(), lease=lease)
    yield cluster
    cluster.close()


def reshard(cluster, devices, shape=(64, 64), chunk_size=None, **networks):
    source = split(cluster, "from", "a0 a1", {"w": shape}, 0)
    destination = split(cluster, "to", devices, {"w": shape}, 1)
    topology = cluster.topology(**networks)
    return Scene(cluster, source, [destination], random_bits, topology, chunk_size=chunk_size)


@pytest.mark.parametrize("shape", [(64, 64), (2000, 1300)])
@pytest.mark.parametrize("devices", ["a0 a1", "b0 b1"])
def test_nothing_is_written_once_the_lease_has_lapsed(cluster, lease, devices, shape):
    scene = reshard(cluster, devices, shape)
    scene.run_and_check()
    for rank in scene.destinations:
        rank.fill()
    lease.until = 0
    attempt = scene.attempt()
    attempt.start()
    assert "lost touch" in str(attempt.wait(devices[0])[0].error)
    for rank in scene.destinations:
        rank.check()


def test_a_repeated_small_copy_needs_no_other_thread(cluster):
    scene = reshard(cluster, "a0 a1")
    scene.run_and_check()
    ended_in = []
    (backend,) = scene.copy.workers.values()
    backend.start(scene.attempt().run, lambda _: ended_in.append(threading.current_thread()))
    assert ended_in == [threading.current_thread()]


def test_descriptors_and_threads_stay_flat(cluster):
    scene = reshard(cluster, "b0 b1", **GATEWAY)
    for _ in range(20):
        scene.run_and_check()
    descriptors, threads = len(os.listdir("/proc/self/fd")), threading.active_count()
    for _ in range(200):
        scene.run_and_check()
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 16
    assert threading.active_count() <= threads + 16


def test_unmap_lets_the_memory_go(cluster):
    scene = reshard(cluster, "a0 a1")
    scene.run_and_check()
    rank = scene.destinations[0]
    inode = str(os.fstat(rank.memory.fds[0]).st_ino)

    def mappings():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return sum("memfd:" in line and line.split()[4] == inode for line in lines)

    assert mappings() == 2
    cluster.backend(rank.device).unmap(rank.id)
    assert mappings() == 1
    attempt = scene.attempt()
    attempt.start()
    assert "has not mapped" in str(attempt.wait()[0].error)


def one_shard(cluster, size, segment_size):
    (layout,) = split(cluster, "set", "a0", {"w": (size,)}, dtype=DType.uint8).ranks
    strides = np.array([[1] + [0] * (MAX_DIMS - 1)])
    return layout, MemoryMap(
        (Segment(segment_size),), np.zeros(1, np.int32), np.array([5]), strides
    )


def test_faulting_in_leaves_holes_alone(cluster):
    buffer = SharedBuffer.allocate(1 << 20)
    os.ftruncate(buffer.fd, 100 << 20)
    blocks = os.fstat(buffer.fd).st_blocks
    memory = MappedSegments(*one_shard(cluster, 99 << 20, 100 << 20), [buffer.fd])
    memory.fault_in()
    smaps = Path("/proc/self/smaps").read_text().split(f"{memory.rank.bases[0]:x}-")[1]
    memory.close()
    assert int(smaps.split("Rss:")[1].split()[0]) >= 1024
    assert os.fstat(buffer.fd).st_blocks == blocks


@pytest.mark.parametrize(
    ("size", "claimed", "message"), [(4096, 4096, "outside the memory"), (8, 1 << 20, "claims")]
)
def test_memory_that_is_not_there_is_refused(cluster, size, claimed, message):
    buffer, backend = SharedBuffer.allocate(4096), cluster.backend(cluster.device("a0"))
    with pytest.raises(InputError, match=message):
        backend.map(1, *one_shard(cluster, size, claimed), [buffer.fd])


def test_a_slot_outside_the_registers_is_refused(cluster):
    attempt = reshard(cluster, "b0").attempt()
    for slots in attempt.slots.values():
        slots[:] = [Slot(0, (1 << 20) - 8, 16)] * len(slots)
    attempt.start()
    assert all("outside the device's registers" in str(each.error) for each in attempt.wait())


@pytest.mark.parametrize("chunk_size", [None, 4096])  # the second fills many batches of spans
def test_spans_account_for_every_byte_and_hops_pair_up(cluster, chunk_size):
    scene = reshard(cluster, "a1 b0", (1000, 1000), chunk_size, **GATEWAY)
    tracing.start_recording()
    scene.run_and_check()
    spans = json.loads(tracing.stop_recording())["spans"]
    sizes = {}
    for name, track, *_, args in spans:
        sizes[name] = sizes.get(name, 0) + args["bytes"]
        assert name != "copy" or track == "cpu:1"
    assert sizes == {"copy": 2_000_000, "send": 4_000_000, "receive": 4_000_000}
    outs, ins = ([span[end] for span in spans if span[end]] for end in (4, 5))
    assert sorted(outs) == sorted(set(ins))
