"""How communicators are set up, kept and ended, and NCCL's rules for them.

The doubles count each breach of those rules, and a cluster fails as it closes if there was one.
"""

import contextlib
import signal
import threading
import time

import numpy as np
import pytest

from rigs.conformance.scenes import broadcast, until
from rigs.gpu import platforms
from rigs.gpu.faulty import FaultyCluster, kill_worker, reshard
from tensorway.core.cluster.registers import RegisterSet
from tensorway.core.errors import CancelledError, LinkError

SMALL, LARGE = {"w": (64, 64)}, {"w": (2048, 1024)}
MODEST = RegisterSet((1 << 20,))
OTHERS = "a1 b0 b1 c0 d0"


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            contextlib.closing(FaultyCluster(tmp_path, **{"most": 32} | options))
        )


def fan_out(cluster, peers, shapes, **options):
    """One plan for each peer, so that no GPU passes bytes on to another."""
    topology = cluster.topology(MODEST)
    return [broadcast(cluster, shapes, peer, topology, peer, **options) for peer in peers.split()]


def start_together(scenes):
    """The runs may share slots, because their contiguous chunks never use one."""
    attempts = [scene.attempt() for scene in scenes]
    for attempt in attempts:
        attempt.start()
    return attempts


def thread_names():
    return [thread.name for thread in threading.enumerate()]


def test_set_ups_go_a_few_at_a_time_and_outlive_their_plans(start):
    cluster = start(order="issued")
    scenes = fan_out(cluster, OTHERS, SMALL)
    with cluster.fault("a", "slow"):
        attempts = start_together(scenes)
        until(lambda: cluster.of("a0").counters()["communicators"] >= 4)
        time.sleep(0.2)
        assert cluster.of("a0").counters()["communicators"] == 4
    for attempt, scene in zip(attempts, scenes, strict=True):
        attempt.succeed()
        scene.check()
    cluster.clear()
    with cluster.counting("a0") as risen:
        reshard(cluster, "a0", "b0 b1", LARGE).run_and_check()
    assert risen["groups"] and not risen["communicators_made"]

    # Every GPU now dials more peers than it has threads, while all of them dial it.
    everywhere = f"a0 {OTHERS}"
    scene = reshard(cluster, everywhere, everywhere, {"w": (96, 96)}, "-all")
    scene.run_and_check()
    with contextlib.ExitStack() as stack:
        counts = [stack.enter_context(cluster.counting(name)) for name in everywhere.split()]
        scene.run_and_check()
    assert not any(risen["communicators_made"] for risen in counts)
    names = cluster.of("b0").remote.call(thread_names)
    assert sum(name.startswith("nccl") for name in names) <= 9


def test_connecting_has_a_deadline_which_does_not_count_the_wait_for_other_pairs(start):
    cluster = start(timeout=0.4)
    doomed, queued = fan_out(cluster, "b0 c0", SMALL)
    with cluster.fault("b", "unreachable"):
        # The pair that will wait begins its set-up first, so its time would run out first.
        with cluster.fault("c", "slow"):
            (waiting,) = start_together([queued])
            until(lambda: cluster.of("c0").counters()["communicators"])
            time.sleep(0.2)
            (attempt,) = start_together([doomed])
            until(lambda: cluster.of("b0").counters()["communicators"])
            time.sleep(0.5)
        errors = [str(outcome.error) for outcome in attempt.wait()]
    assert all("could not connect to" in error for error in errors)
    assert any("did not set up a communicator in 2.4 s" in error for error in errors)
    waiting.succeed()
    queued.check()
    doomed.run_and_check()


def test_a_peer_that_freezes_while_connecting_holds_others_up_for_one_timeout(start):
    cluster = start(timeout=0.8)
    doomed, spared = fan_out(cluster, "d0 b0", SMALL)
    spared.run_and_check()
    frozen = cluster.of("d0").remote.process
    with cluster.fault("d", "unreachable"):
        (attempt,) = start_together([doomed])
        until(lambda: cluster.of("d0").counters()["communicators"])
        time.sleep(0.3)
        frozen.send_signal(signal.SIGSTOP)
        try:
            spared.run_and_check()
            assert "it was silent for 0.8 s" in str(attempt.wait("a")[0].error)
        finally:
            frozen.send_signal(signal.SIGCONT)
        assert attempt.wait("d")[0].error


def test_ends_with_different_versions_say_so_before_nccl_sees_them(start):
    cluster = start()
    cluster.of("a0")  # starts it, with the usual version
    cluster.platform.machine.environment["TENSORWAY_DOUBLE_NCCL"] = "22703"
    scene = broadcast(cluster, SMALL, "b0")
    attempt = scene.attempt()
    attempt.start("a")
    assert "it has NCCL 2.27.3, and this worker has 2.28.9" in str(attempt.wait()[0].error)


def test_the_jobs_own_settings_do_not_reach_nccl(start):
    names = ("BUFFSIZE", "MAX_CTAS", "P2P_NET_CHUNKSIZE", "MIN_NCHANNELS", "IB_QPS_PER_CONNECTION")
    framing = ("SOCKET_INLINE", "SOCKET_MIN_TASKSIZE", "IB_RECEIVER_SIDE_MATCHING_SCHEME")
    others = ("OOB_NET_ENABLE", "COMM_BLOCKING")
    variables = {f"NCCL_{name}": "{node}" for name in (*names, *framing, *others)}
    broadcast(start(variables=variables), SMALL, "b0").run_and_check()


@pytest.mark.parametrize("version", [22809, 22105])
def test_the_groups_of_several_communicators_are_put_in_order(start, version):
    cluster = start(nccl=version, variables={"NCCL_LAUNCH_ORDER_IMPLICIT": "0"})
    reshard(cluster, "a0 b0", "a0 b0", LARGE, chunk_size=1 << 17).run_and_check()
    assert cluster.of("a0").counters()["misuses"] == 0


def test_peers_that_die_one_after_another_cost_only_their_own_runs(start):
    """Freeing the first's communicator would wait for the kernel that is stuck on the second."""
    cluster = start()
    *doomed, spared = scenes = fan_out(cluster, "c0 d0 b0", SMALL)
    for scene in scenes:
        scene.run_and_check()
    before = cluster.of("a0").counters()["groups"]
    with cluster.fault("c", "stall"), cluster.fault("d", "stall"):
        attempts = start_together(doomed)
        until(lambda: cluster.of("a0").counters()["groups"] == before + 2)
        for name, scene, attempt in zip(("c0", "d0"), doomed, attempts, strict=True):
            kill_worker(cluster, name, scene.copy)
            assert isinstance(attempt.wait("a")[0].error, LinkError)
            spared.run_and_check()
    until(lambda: cluster.of("a0").counters()["communicators"] == 1)


def test_groups_queued_for_a_frozen_peer_delay_other_runs_until_it_is_given_up(start):
    """NCCL starts groups in order, so none passes one that waits behind a stuck kernel."""
    cluster = start(timeout=4.0)
    doomed = reshard(cluster, "a0", "d0 d0", LARGE, chunk_size=1 << 18)
    (spared,) = fan_out(cluster, "b0", SMALL)
    doomed.run_and_check()
    spared.run_and_check()
    frozen, before = cluster.of("d0").remote.process, cluster.of("a0").counters()["groups"]
    with cluster.fault("d", "stall"):
        (attempt,) = start_together([doomed])
        until(lambda: cluster.of("a0").counters()["groups"] > before + 1)
        frozen.send_signal(signal.SIGSTOP)
        try:
            (other,) = start_together([spared])
            time.sleep(0.1)
            assert not any(outcome.done() for outcome in other.outcomes.values())
            attempt.abort("a")
            other.succeed()
        finally:
            frozen.send_signal(signal.SIGCONT)
        assert all(outcome.error for outcome in attempt.wait())
    spared.check()


@pytest.mark.parametrize("peer", ["frozen", "alive"])
def test_a_cancelled_run_ends_even_behind_another_runs_stuck_kernels(start, peer):
    """Otherwise the agent would kill the worker, and with it every copy on that GPU."""
    cluster = start(timeout=8.0 if peer == "frozen" else 2.0)
    stuck = reshard(cluster, "a0", "d0 d0", LARGE, chunk_size=1 << 18)
    behind, spared = fan_out(cluster, "b0 c0", SMALL)
    for scene in (stuck, behind, spared):
        scene.run_and_check()
    process = cluster.of("d0").remote.process
    with cluster.fault("d", "stall"):
        before = cluster.of("a0").counters()["groups"]
        (first,) = start_together([stuck])
        until(lambda: cluster.of("a0").counters()["groups"] > before + 1)
        time.sleep(0.1)
        before = cluster.of("a0").counters()["groups"]
        if peer == "frozen":
            process.send_signal(signal.SIGSTOP)
        try:
            cancelled, bystander = start_together([behind, spared])
            until(lambda: cluster.of("a0").counters()["groups"] == before + 2)
            time.sleep(0.05)
            cancelled.abort("a")
            assert isinstance(cancelled.wait("a")[0].error, CancelledError)
            assert first.wait("a")[0].error.node == "d"
            if peer == "frozen":
                bystander.succeed()
        finally:
            process.send_signal(signal.SIGCONT)
        for attempt in (first, cancelled, bystander):
            attempt.wait()
    behind.run_and_check()


def test_nothing_is_posted_past_a_launch_in_progress_or_an_unanswered_offer(start):
    """However long either takes. The peer may have posted its half of that batch already."""
    cluster = start(timeout=1.0)
    scenes = first, second = fan_out(cluster, "d0 b0", SMALL)
    for scene in scenes:
        scene.run_and_check()
    with cluster.fault("a", "unlaunched"):
        attempts = start_together(scenes)
        until(
            lambda: all(cluster.of(n).waits()["link.receive"]["active_count"] for n in ("b0", "d0"))
        )
        time.sleep(0.4)
        assert cluster.of("a0").counters()["misuses"] == 0
    for attempt in attempts:
        attempt.succeed()

    early, process = first.attempt(), cluster.of("d0").remote.process
    early.start("d")
    time.sleep(0.2)  # for it to say that it is ready
    process.send_signal(signal.SIGSTOP)
    try:
        with cluster.counting("a0") as risen:
            early.start("a")
            until(lambda: cluster.of("a0").waits()["link.send"]["active_count"])
            (late,) = start_together([second])
            time.sleep(0.4)
    finally:
        process.send_signal(signal.SIGCONT)
    assert risen["groups"] == 0
    early.succeed()
    late.succeed()


def spare_a_large_block():
    gpu = platforms._here["backend"]._gpu
    stream = gpu.take_stream()
    gpu.upload(np.zeros(16 << 20, np.uint8), stream)
    gpu.finish(stream)


def test_a_worker_frees_nothing_while_a_pair_is_stuck_connecting(start):
    """Freeing waits for that pair's kernel, on the thread that would have to give it up."""
    cluster = start(timeout=0.4)
    (doomed,), local = fan_out(cluster, "d0", SMALL), reshard(cluster, "a0", "a0", SMALL)
    with cluster.fault("d", "stall"):
        (attempt,) = start_together([doomed])
        until(lambda: cluster.of("d0").counters()["communicators"])
        time.sleep(0.3)
        cluster.of("a0").remote.call(spare_a_large_block)
        attempt.abort()
        attempt.wait()
        local.run_and_check()


def test_a_worker_whose_abort_hangs_ends_even_with_no_run(start):
    cluster = start(most=0, timeout=0.2)
    scene = broadcast(cluster, SMALL, "b0")
    with cluster.fault("a", "stuck"):
        start_together([scene])[0].succeed()
        until(lambda: cluster.of("a0").remote.process.poll())


def test_packed_chunks_share_groups(start):
    cluster = start()
    scene = reshard(cluster, "a0", "b0 b1 c0 d0", LARGE, chunk_size=1 << 16)
    with cluster.counting("a0") as risen:
        scene.run_and_check()
    assert risen["launches"] == risen["sends"] == 128
    assert risen["groups"] <= 128 / 4 + 8
