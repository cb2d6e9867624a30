"""A peer is killed in the middle of a copy. On a machine with a GPU, NCCL is the real one."""

import contextlib
import signal

import pytest

from rigs.conformance.harness import Cluster
from rigs.conformance.scenes import broadcast, until
from rigs.gpu.faulty import kill_worker, reshard
from rigs.gpu.machines import BEST
from rigs.gpu.platforms import GpuPlatform
from tensorway.core.errors import LinkError


@pytest.mark.parametrize("machine", [BEST])
def test_both_ends_survive_a_relay_that_is_killed(machine):
    with (
        contextlib.closing(GpuPlatform()) as platform,
        contextlib.closing(Cluster(platform, link_timeout=15.0)) as cluster,
    ):
        # Tiny chunks keep the copy going for long enough, even on a GPU.
        scene = reshard(
            cluster, "a0", "b0", {"w": (8192, 1024)}, force_relays=("c",), chunk_size=4096
        )
        attempt = scene.attempt()
        attempt.start()
        until(lambda: attempt.progress("b")[0].written)
        # Stopping it first leaves its peers with kernels that wait for it.
        cluster.backend(cluster.device("c0")).remote.process.send_signal(signal.SIGSTOP)
        kill_worker(cluster, "c0", scene.copy)
        for outcome in attempt.wait("ab"):
            assert isinstance(outcome.error, LinkError) and outcome.error.node == "c"
        cluster.clear()
        broadcast(cluster, {"w": (64, 64)}, "b0", force_relays=("c",)).run_and_check()
