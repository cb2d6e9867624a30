"""Real agents on shaped links divide their traffic as planned. Nothing here is timed."""

import json
import sys
import time
from contextlib import ExitStack

import numpy as np
import pytest

import tensorway as tw
from rigs import netns
from rigs.planner.builders import node, topology

MBIT = 1.25e-4  # in GB/s
MIB = 1 << 20


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if reason := netns.unavailable():
        pytest.skip(reason)
    shape = topology(
        node("a", east=1000 * MBIT),
        node("wide", east=60 * MBIT, west=60 * MBIT),
        node("narrow", east=20 * MBIT, west=20 * MBIT),
        node("b", west=1000 * MBIT),
        node("fast", east=1000 * MBIT),
        node("slow", east=0.5 * MBIT),
    )
    with netns.shaped_cluster(shape, tmp_path_factory.mktemp("shaped")) as cluster:
        yield cluster


@pytest.fixture
def start_copy(cluster, unique):
    """Give a function that starts a copy and returns (transfer, values, destination arrays)."""
    with ExitStack() as stack:

        def attach(name, size):
            client = stack.enter_context(tw.connect(cluster.socket(name)))
            array = client.empty((size,), "uint8")
            return client, client.attach(unique(name), {"w": array}), array

        def start(size, *destinations):
            client, source, values = attach("a", size)
            with source.write(version=1):
                values[:] = np.random.default_rng(0).integers(1, 256, size, np.uint8)
            arrays = [attach(name, size)[2] for name in destinations]
            targets = [client.tensors(unique(name)) for name in destinations]
            return client.copy(client.tensors(unique("a")), targets, version=1), values, arrays

        yield start


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_paths_of_different_speed_run_at_once_and_in_proportion(cluster, start_copy):
    def carried():
        return np.array(
            [cluster.namespaces.sent_bytes(name, "west") for name in ("wide", "narrow")]
        )

    transfer, values, [array] = start_copy(32 * MIB, "b")
    seen = [carried()]
    wait_until(lambda: seen.append(carried()) or transfer.done())
    transfer.wait(1)

    assert np.array_equal(array, values)
    shares = np.array([*seen, carried()]) / (24 * MIB, 8 * MIB)
    assert shares[-1] == pytest.approx([1.05, 1.05], abs=0.06)
    # If one path waited for the other, one would finish before the other began.
    assert np.abs(shares[:, 0] - shares[:, 1]).max() < 0.6


def test_a_slow_receiver_does_not_hold_up_a_fast_one(start_copy):
    # The slow link needs 18 minutes for this, which is more than socket buffers can hide.
    transfer, values, [slow, fast] = start_copy(64 * MIB, "slow", "fast")
    wait_until(lambda: fast[-1] and np.array_equal(fast, values))

    assert not transfer.done()
    assert np.count_nonzero(slow) < len(slow) / 4
    transfer.cancel()
    wait_until(transfer.done)


def test_a_replica_found_slow_gets_its_own_copy_until_its_link_recovers(cluster, unique):
    def status(*flags):
        return cluster.run([sys.executable, "-m", "tensorway", "status", *flags])

    def described(part):
        return json.loads(status("--json"))[part]

    with ExitStack() as stack:
        clients = {
            n: stack.enter_context(tw.connect(cluster.socket(n))) for n in ("a", "fast", "b")
        }
        arrays = {name: client.empty((4 * MIB,), "uint8") for name, client in clients.items()}
        sets = {
            name: client.attach(unique(name), {"w": arrays[name]}, snapshots=3 * (name == "a"))
            for name, client in clients.items()
        }
        stack.callback(cluster.namespaces.shape, "fast", "east", 125e6)

        def step(version, *names):
            with sets["a"].write(version=version):
                arrays["a"][:] = version
            client = clients["a"]
            return client.copy(
                client.tensors(unique("a")), [client.tensors(unique(n)) for n in names]
            )

        cluster.namespaces.shape("fast", "east", 3e6)
        step(1, "fast").wait(60)
        (link,) = described("slow_links")
        assert (link["link"], link["declared"]) == ("into fast on east", 125e6)
        assert 1.5e6 < link["speed"] < 6e6
        assert "Slow link: into fast on east carries" in status()

        # Now it would need minutes. In one broadcast with it, `b` would commit no sooner.
        cluster.namespaces.shape("fast", "east", 2e4)
        transfer = step(2, "fast", "b")
        wait_until(lambda: any(s["name"] == unique("b") and s["valid"] for s in described("sets")))
        assert not transfer.done()

        cluster.namespaces.shape("fast", "east", 125e6)
        transfer.wait(60)
        step(3, "fast").wait(60)
        assert described("slow_links") == []
        assert (arrays["b"] == 2).all() and (arrays["fast"] == 3).all()
