"""Coded runs on every platform: deltas through layouts and relays, and frames that go wrong."""

import itertools
import socket
import threading
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from rigs.conformance.harness import backwards, dense, every_other, transposed
from tensorway.core.plans.problem import CopyProblem, Hints
from tensorway.core.plans.run import Coding, Endpoint, Records
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.layout import Holding, RankLayout, SetLayout
from tensorway.memory import _record
from tensorway.memory.history_ring import HistoryRing
from tensorway.memory.recorder import SPAN, Recorder

SHAPE = (131, 203)
DTYPES = {"a": ml_dtypes.bfloat16, "b": np.float32, "c": np.int8, "d": np.int64}
WHOLE_BYTES = SHAPE[0] * SHAPE[1] * 15


def version(number):
    """Each version changes about one element in a hundred."""
    rng = np.random.default_rng(0)
    tensors = {name: (rng.normal(0, 40, SHAPE)).astype(dtype) for name, dtype in DTYPES.items()}
    for _ in range(number):
        for tensor in tensors.values():
            tensor.view(f"u{tensor.itemsize}")[rng.random(SHAPE) < 0.01] += 1
    return lambda name, holding: tensors[name].astype(holding.dtype.numpy)


def layout(cluster, name, devices, dim, **dtypes):
    ranks = []
    for part in np.array_split(np.arange(SHAPE[dim]), len(devices)):
        offset = tuple(int(part[0]) * (d == dim) for d in range(2))
        box = Box(offset, tuple(len(part) if d == dim else SHAPE[d] for d in range(2)))
        held = {n: Holding(DType.of(t), SHAPE, (box,)) for n, t in (DTYPES | dtypes).items()}
        ranks.append(RankLayout.of(held))
    return SetLayout(name, tuple(ranks), tuple(map(cluster.device, devices)))


def records_of(rank, versions):
    """Records the versions' changes as a trainer would, counting from the rank's first shard."""
    first = int(rank.map.offset[0])
    images = [rank.image(each)[first:] for each in versions]
    recorder = Recorder(ring := np.zeros(HistoryRing.size_for(len(images[0])), np.uint8), 0)
    for number, (old, new) in enumerate(itertools.pairwise(images), 1):
        span = new.ctypes.data, 0, 0, old.ctypes.data, 0, 0, len(new)
        assert recorder.record(number - 1, number, [np.array([span], SPAN)], 1)
    return Records(ring, recorder.history.between(0, len(versions) - 1))


class DeltaScene:
    """The source holds version 2, and the destinations version 0."""

    def __init__(self, cluster, destinations, topology=None, stores=(dense, dense), **hints):
        versions = [version(number) for number in range(3)]
        source, self.whole = layout(cluster, "source", ["a0", "a1"], 0), versions[-1]
        self.sets = {"source": cluster.attach(source, stores[0])}
        self.sets |= {each.name: cluster.attach(each, stores[1]) for each in destinations}
        for name, ranks in self.sets.items():
            for rank in ranks:
                rank.fill(self.whole if name == "source" else versions[0])
        hints = Hints(chunk_size=32 << 10, **hints)
        problem = CopyProblem((source,), tuple(destinations), hints=hints, coded=True)
        self.attempt = cluster.plan(problem, topology).attempt(self.sets)
        sources = enumerate(self.sets["source"])
        self.records = {("source", n): records_of(rank, versions) for n, rank in sources}
        self.attempt.run = replace(self.attempt.run, coding=Coding(0, self.records))

    def run_and_check(self):
        self.attempt.start()
        outcomes = self.attempt.succeed()
        assert sum(outcome.written for outcome in outcomes) == self.attempt.copy.plan.bytes
        for ranks in self.sets.values():
            for rank in ranks:
                rank.check(self.whole)
        return self.attempt.traffic()

    def refusal(self):
        """Runs until node d fails, and returns its error."""
        self.attempt.start()
        (outcome,) = self.attempt.wait("d")
        self.attempt.abort()
        self.attempt.wait()
        return str(outcome.error)


@pytest.mark.parametrize(
    "stores", [(dense, backwards), (transposed, dense), (every_other, transposed)]
)
def test_a_delta_is_resharded_between_any_strides(cluster, stores):
    replica = layout(cluster, "replica", ["b0", "b1"], 1, a=np.float32)
    traffic = DeltaScene(cluster, [replica], stores=stores).run_and_check()
    assert 0 < traffic["a", "b"] < WHOLE_BYTES / 25


def test_the_plain_build_records_the_same_changes(cluster):
    (rank,) = cluster.attach(layout(cluster, "source", ["a0"], 0))
    with_vectors = records_of(rank, [version(0), version(1)])
    try:
        assert not _record.use_vectors(False)
        assert np.array_equal(records_of(rank, [version(0), version(1)]).ring, with_vectors.ring)
    finally:
        _record.use_vectors(True)


def test_a_delta_is_passed_on_by_a_relay_and_by_a_destination(cluster):
    topology = cluster.topology(a="east", c="east middle", b="middle west", d="west")
    replicas = [layout(cluster, "near", ["b0"], 1), layout(cluster, "far", ["d0"], 1)]
    traffic = DeltaScene(cluster, replicas, topology).run_and_check()
    assert traffic.keys() == {("a", "c"), ("c", "b"), ("b", "d")}
    assert len(set(traffic.values())) == 1 and traffic["b", "d"] < WHOLE_BYTES / 25


def test_chunks_with_a_cast_or_with_overwritten_records_travel_whole(cluster):
    scene = DeltaScene(cluster, [layout(cluster, "replica", ["d0"], 1, b=np.float16)])
    ring, extents = scene.records["source", 1]
    ring[:8].view(np.int64)[0] = extents[-1][0] + 1
    ring[16:] = np.frombuffer(np.random.default_rng(0).bytes(len(ring) - 16), np.uint8)
    assert WHOLE_BYTES * 0.45 < scene.run_and_check()["a", "d"] < WHOLE_BYTES * 0.7


def test_a_delta_on_the_wrong_base_fails_and_is_not_written(cluster):
    scene = DeltaScene(cluster, [layout(cluster, "replica", ["d0"], 1)])
    (rank,), other = scene.sets["replica"], version(1)
    rank.fill(other)
    assert "refused a delta from version 0 sent by a/" in scene.refusal()
    rank.check(other)


def test_a_delta_is_refused_by_a_run_that_has_no_base(cluster):
    scene = DeltaScene(cluster, [layout(cluster, "replica", ["d0"], 1)])
    scene.attempt.run = replace(scene.attempt.run, coding=Coding(None, scene.records))
    assert "there is no base here" in scene.refusal()
    scene.sets["replica"][0].check(version(0))


# The caller's handshake and open request take 83 bytes, a frame's header 32, and a descriptor 16.
@pytest.mark.parametrize(
    ("position", "words"),
    [(83 + 32 + 7, "it claims"), (83 + 32 + 16 + 32 + 20, "refused a delta"), (None, "lost its")],
    ids=["oversized", "corrupt", "truncated"],
)
def test_a_frame_that_is_damaged_on_its_way_ends_the_run(cluster, position, words):
    scene = DeltaScene(cluster, [layout(cluster, "replica", ["d0"], 1)])
    run, target = scene.attempt.run, cluster.device("d0")

    def pump(source, sink, damages):
        with source, sink:
            passed = 0
            while data := bytearray(receive(source)):
                if damages and position is None and passed + len(data) > 170:
                    sink.sendall(data[: 170 - passed])
                    break
                if damages and position is not None and 0 <= position - passed < len(data):
                    data[position - passed] ^= 0x10
                passed += len(data)
                if sink.send(data) < len(data):
                    break
            shut(source, sink)

    def serve(listener, port):
        while (caller := accept(listener)) is not None:
            worker = socket.create_connection(("127.0.0.1", port), 30)
            for ends in ((caller.dup(), worker.dup(), True), (worker, caller, False)):
                threading.Thread(target=quietly, args=(pump, *ends), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, proxy = cluster.backend(target).port, Endpoint(*listener.getsockname())
        threading.Thread(target=serve, args=(listener, port), daemon=True).start()
        endpoints = {key: proxy if key[0] == target else at for key, at in run.endpoints.items()}
        scene.attempt.run = replace(run, endpoints=endpoints)
        assert words in scene.refusal()
        shut(listener)
    scene.sets["replica"][0].check(version(0))


def quietly(call, *arguments):
    try:
        return call(*arguments)
    except OSError:
        return None


def receive(connection):
    return quietly(connection.recv, 1 << 16) or b""


def accept(listener):
    return (quietly(listener.accept) or [None])[0]


def shut(*connections):
    for each in connections:
        quietly(each.shutdown, socket.SHUT_RDWR)
