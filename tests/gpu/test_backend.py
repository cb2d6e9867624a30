"""What the GPU backend does beyond the conformance suite, seen through the doubles' counters."""

import contextlib
import json
import signal
import time

import numpy as np
import pytest

from rigs.conformance.harness import every_other, transposed
from rigs.conformance.scenes import broadcast, until
from rigs.gpu.faulty import MOST_COMMUNICATORS, FaultyCluster, kill_worker, reshard
from tensorway.core.cluster.registers import RegisterSet
from tensorway.core.errors import CancelledError, LinkError
from tensorway.telemetry import tracing

SMALL, LARGE = {"w": (64, 64)}, {"w": (2048, 1024)}
MODEST = RegisterSet((1 << 20,))


@pytest.fixture(scope="module")
def running_cluster(tmp_path_factory):
    cluster = FaultyCluster(tmp_path_factory.mktemp("faults"))
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    running_cluster.clear()


def test_a_copy_on_one_gpu_is_one_launch(cluster):
    scene = reshard(
        cluster,
        "a0",
        "a0",
        {f"w{n}": (n + 1, 16) for n in range(200)},
        stores=(every_other, transposed),
    )
    scene.run_and_check()
    with cluster.counting("a0") as risen:
        scene.run_and_check()
    assert (risen["launches"], risen["groups"], risen["uploads"]) == (1, 0, 0)


def test_contiguous_memory_goes_straight_and_in_groups(cluster):
    scene = broadcast(cluster, LARGE, "b0", chunk_size=1 << 16)
    with cluster.counting("a0") as sender, cluster.counting("b0") as receiver:
        scene.run_and_check()
    assert sender["launches"] == receiver["launches"] == 0
    assert sender["sends"] == receiver["receives"] == 128
    assert sender["groups"] <= 8


def test_a_repeated_copy_sets_nothing_up_and_never_waits_for_the_gpu(cluster):
    scene = reshard(cluster, "a0 a1", "b0 b0", LARGE, force_relays=("c",), chunk_size=1 << 18)
    scene.run_and_check()
    with contextlib.ExitStack() as stack:
        counts = [stack.enter_context(cluster.counting(name)) for name in ("a0", "c0", "b0")]
        scene.run_and_check()
    for risen in counts:
        assert risen["groups"] > 2
        for name in ("communicators_made", "host_waits", "uploads", "device_bytes", "pinned_bytes"):
            assert risen[name] == 0, name
    assert cluster.of("a0").waits()["communicator.setup"]["total_calls"] >= 1
    assert not any(each["active_count"] for each in cluster.of("c0").waits().values())


def test_memory_is_the_registers_and_a_constant(cluster):
    for rows in (64, 4096):
        reshard(cluster, "a0", "b0 b1", {"w": (rows, 512)}, str(rows)).run_and_check()
        counters = cluster.of("b1").counters()
        assert counters["pinned_bytes"] == cluster.registers.total
        assert 0 < counters["device_bytes"] - cluster.registers.total <= 64 << 10


def test_nothing_is_posted_until_both_ends_are_ready(cluster):
    scene = broadcast(cluster, LARGE, "b0")
    scene.run_and_check()
    for early, late in (("a0", "b0"), ("b0", "a0")):
        attempt = scene.attempt()
        with cluster.counting(early) as risen:
            attempt.start(early[0])
            until(lambda: attempt.progress(early[0])[0].waiting_for == (cluster.device(late),))  # noqa: B023
            time.sleep(0.05)
        assert risen["groups"] == 0
        attempt.start()
        attempt.succeed()


def test_a_small_run_overtakes_a_large_one_on_the_same_pair(cluster):
    topology = cluster.topology(MODEST)
    large = reshard(cluster, "a0", "b0 b0", LARGE, "-large", topology=topology, chunk_size=1 << 14)
    small = broadcast(cluster, SMALL, "b0", topology, "-small")
    small.run_and_check()
    first, ended = large.attempt(), []
    second = small.attempt(beside=first)
    with cluster.fault("a", "stall"):
        first.start()
        until(lambda: cluster.of("b0").waits()["link.receive"]["active_count"])
        second.start()
        for attempt in (first, second):
            attempt.outcomes["b", ("cuda:0",)].add_done_callback(
                lambda _, a=attempt: ended.append(a)
            )
    second.succeed()
    first.succeed()
    assert ended == [second, first]
    large.check()
    small.check()


def test_a_cancel_costs_no_communicator_and_no_other_run(cluster):
    topology = cluster.topology(MODEST)
    scenes = [broadcast(cluster, LARGE, "b0", topology, name, chunk_size=1 << 14) for name in "xy"]
    scenes[0].run_and_check()
    cancelled = scenes[0].attempt()
    other = scenes[1].attempt(beside=cancelled)
    with cluster.counting("a0") as risen:
        with cluster.fault("a", "stall"):
            cancelled.start()
            other.start()
            until(lambda: cluster.of("b0").waits()["link.receive"]["active_count"])
            cancelled.abort("a")
        assert [type(each.error) for each in cancelled.wait()] == [CancelledError, LinkError]
        other.succeed()
    scenes[1].check()
    assert risen["communicators_made"] == risen["communicators"] == 0


@pytest.mark.parametrize("source", ["b0", "a0", "a1"], ids=["kernel", "NCCL", "TCP"])
def test_a_worker_whose_lease_has_lapsed_writes_nothing(cluster, source, monkeypatch):
    monkeypatch.setattr(cluster.platform, "host_devices", {"a1"})
    scene = reshard(cluster, source, "b0", SMALL)
    attempt = scene.attempt()
    cluster.of("b0").lease_until(0.0)
    try:
        attempt.start()
        assert "lost touch" in str(attempt.wait("b")[0].error)
    finally:
        cluster.of("b0").lease_until(float("inf"))
    attempt.abort()
    attempt.wait()
    scene.destinations[0].check()
    scene.run_and_check()
    cluster.clear()


def test_idle_communicators_are_bounded_and_come_back(cluster):
    scenes = [
        reshard(cluster, *ends, SMALL, "".join(ends))
        for peer in ("a1", "b0", "b1", "c0")
        for ends in (("a0", peer), (peer, "a0"))
    ]
    for scene in scenes * 2:
        scene.run_and_check()
        until(lambda: cluster.of("a0").counters()["communicators"] <= MOST_COMMUNICATORS)


def test_a_failed_set_up_is_logged_and_the_next_run_tries_again(cluster):
    scene = reshard(cluster, "b1", "c0", SMALL)
    attempt = scene.attempt()
    with cluster.fault("b", "refuse"):
        attempt.start("b")
        (outcome,) = attempt.wait()
    assert outcome.error.node == "c" and "SYSTEM_ERROR" in str(outcome.error)
    log = cluster.folder / "connections"
    until(lambda: log.exists() and '"rank": 0' in log.read_text())
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert {"local": "b/cuda:1", "remote": "c/cuda:0", "size": 2}.items() <= next(
        record for record in records if record["rank"] == 0
    ).items()
    until(lambda: '"rank": 1' in log.read_text())
    scene.run_and_check()


@pytest.mark.parametrize("last", ["b0", "b1"], ids=["over NCCL", "over TCP"])
def test_bytes_count_only_once_every_sender_above_has_ended_well(cluster, last, monkeypatch):
    """An aborted send can deliver rubbish, and a relay passes on whatever arrives."""
    monkeypatch.setattr(cluster.platform, "host_devices", {"b1"})
    scene = broadcast(cluster, SMALL, last, force_relays=("c",), chunk_size=1 << 14)
    scene.run_and_check()
    attempt = scene.attempt()
    with cluster.fault("a", "linger"):
        attempt.start()
        until(lambda: attempt.progress("c")[0].moved >= 64 * 64 * 4)
        time.sleep(0.3)
        assert not any(outcome.done() for outcome in attempt.outcomes.values())
        with cluster.fault("a", "error"):
            assert "REMOTE_ERROR" in str(attempt.wait("a")[0].error)
    assert attempt.wait("c")[0].error.node == "a"
    attempt.abort("b")
    assert attempt.wait("b")[0].error is not None
    scene.run_and_check()
    cluster.clear()


@pytest.mark.parametrize("how", ["dies", "freezes"])
def test_a_lost_peer_disturbs_only_its_own_runs(cluster, how):
    topology = cluster.topology(MODEST)
    # A second group for a frozen peer would hold up later ones, which is tested elsewhere.
    doomed = broadcast(cluster, LARGE if how == "dies" else SMALL, "d0", topology, "d0")
    spared = broadcast(cluster, LARGE, "b0", topology, "b0")
    doomed.run_and_check()
    spared.run_and_check()
    attempt = doomed.attempt()
    with cluster.counting("a0") as risen, cluster.fault("d", "stall"):
        before = cluster.of("a0").counters()["groups"]
        attempt.start()
        until(lambda: cluster.of("a0").counters()["groups"] > before)
        if how == "dies":
            kill_worker(cluster, "d0", doomed.copy)
        else:
            cluster.of("d0").remote.process.send_signal(signal.SIGSTOP)
        other = spared.attempt(beside=attempt)
        other.start()
        other.succeed()
        if how == "freezes":
            cluster.of("a0").abort(attempt.run.attempt)
        (outcome,) = attempt.wait("a")
    assert isinstance(outcome.error, LinkError if how == "dies" else CancelledError)
    assert risen["communicators_made"] == 0
    if how == "freezes":
        cluster.of("d0").remote.process.send_signal(signal.SIGCONT)
        assert attempt.wait("d")[0].error is not None
        doomed.run_and_check()


def test_spans_are_timed_on_the_gpu_and_their_hops_pair(cluster):
    scene = reshard(cluster, "a0", "b0 b0", LARGE, chunk_size=1 << 19)
    workers = [cluster.of(name).remote for name in ("a0", "b0")]
    began = time.monotonic_ns()
    for worker in workers:
        worker.call(tracing.start_recording)
    scene.run_and_check()
    sent, received = (json.loads(each.call(tracing.stop_recording))["spans"] for each in workers)
    for spans, name in ((sent, "pack"), (sent, "send"), (received, "receive")):
        assert sum(span[-1]["bytes"] for span in spans if span[0] == name) == 2048 * 1024 * 4
    assert all(began < span[2] <= span[3] < time.monotonic_ns() for span in sent + received)
    assert {span[4] for span in sent} - {None} == {span[5] for span in received} - {None} != set()


def test_all_to_all_beside_itself_on_gpus_with_one_queue(tmp_path):
    """Any two GPUs that posted in different orders would wait for each other for ever."""
    cluster = FaultyCluster(tmp_path, 4, order="issued")
    try:
        everywhere, topology = "a0 b0 c0", cluster.topology(MODEST)
        scenes = [
            reshard(
                cluster,
                everywhere,
                everywhere,
                {"w": (768, 384)},
                name,
                topology=topology,
                chunk_size=4096,
            )
            for name in "xy"
        ]
        for round in range(6):
            first = scenes[0].attempt()
            attempts = first, scenes[1].attempt(beside=first)
            for node in np.random.default_rng(round).permutation(list("abc")):
                for attempt in attempts:
                    attempt.start(node)
            for attempt, scene in zip(attempts, scenes, strict=True):
                attempt.succeed()
                scene.check()
    finally:
        cluster.close()
