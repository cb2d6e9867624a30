"""How communicators are set up, kept and ended, and NCCL's rules for them.

The doubles count each breach of those rules, and a cluster fails as it closes if there was one.
"""

import contextlib
import signal
import threading
import time

import pytest

from rigs.conformance.scenes import broadcast, until
from rigs.gpu.faulty import FaultyCluster, kill_worker, reshard
from tensorway.core.cluster.registers import RegisterSet
from tensorway.core.errors import LinkError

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


def test_connecting_is_part_of_set_up_and_has_its_deadline(start):
    cluster = start(timeout=0.4)
    scene = broadcast(cluster, SMALL, "b0")
    attempt = scene.attempt()
    with cluster.fault("b", "unreachable"):
        attempt.start()
        errors = [str(outcome.error) for outcome in attempt.wait()]
    assert all("could not connect to" in error for error in errors)
    assert any("did not set up a communicator in 2.4 s" in error for error in errors)
    scene.run_and_check()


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
    variables = {f"NCCL_{name}": "{node}" for name in (*names, "COMM_BLOCKING")}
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
