"""Trees, late peers, runs side by side, and runs that end early."""

import time
from dataclasses import replace

import numpy as np
import pytest

from rigs.conformance.harness import Cluster, Scene
from rigs.conformance.scenes import broadcast, until
from rigs.conformance.tensors import random_bits, split, torch_cast
from tensorway.core.cluster.registers import RegisterSet
from tensorway.core.errors import LinkError
from tensorway.core.tensors.dtypes import DType

GATEWAY = {"a": "east", "c": "east west", "b": "west", "d": "west"}
# More than the system's socket buffers hold, so that a sender really has to wait.
LARGE = {"w": (3000, 1024)}


def test_a_relay_counts_what_it_sends(cluster):
    scene = broadcast(cluster, {"w": (1000, 300)}, "b0", cluster.topology(**GATEWAY))
    assert scene.run_and_check().traffic() == {("a", "c"): 1_200_000, ("c", "b"): 1_200_000}


def test_nodes_that_only_dial_out_relay_and_forward(cluster):
    topology = cluster.topology(**GATEWAY)
    nodes = tuple(
        replace(node, networks=tuple(replace(m, inbound=node.name in "ab") for m in node.networks))
        for node in topology.nodes
    )
    scene = broadcast(
        cluster, {"w": (500, 300)}, "b0 d0", replace(topology, nodes=nodes), chunk_size=1 << 16
    )
    for _ in range(3):
        assert set(scene.run_and_check().traffic()) == {("a", "c"), ("c", "b"), ("b", "d")}


def test_a_broadcast_enters_each_node_once(cluster):
    scene = broadcast(cluster, LARGE, "b0 b1 c0 d0 a1", cluster.topology(bandwidth=1e6))
    traffic = scene.run_and_check().traffic()
    for node in "bcd":
        assert sum(size for (_, to), size in traffic.items() if to == node) == 3000 * 1024 * 4
    assert {sender for sender, _ in traffic} > {"a"}


@pytest.mark.parametrize("narrow", [DType.float16, DType.bfloat16])
def test_a_sink_that_widened_passes_on_the_same_bits(cluster, narrow):
    every = np.arange(1 << 16, dtype=np.uint16).view(narrow.numpy)
    shapes = {"w": every.shape}
    with np.errstate(invalid="ignore"):
        wide = np.array(torch_cast(every, DType.float32)).view(np.uint32)
        nans = np.isnan(every)
    bits = every.view(np.uint16)[nans].astype(np.uint32)
    payload = (bits & 0x3FF) << 13 if narrow is DType.float16 else (bits & 0x7F) << 16
    wide[nans] = (bits >> 15) << 31 | 0x7F800000 | payload
    source = split(cluster, "from", "a0", shapes, dtype=narrow)
    replicas = [split(cluster, each, each, shapes) for each in ("c0", "b0", "b1")]
    scene = Scene(
        cluster,
        source,
        replicas,
        lambda _, holding: every if holding.dtype is narrow else wide,
        cluster.topology(**GATEWAY),
    )
    assert scene.run_and_check().traffic() == {("a", "c"): 2 << 16, ("c", "b"): 2 << 16}


@pytest.mark.parametrize("order", ["acb", "bca", "cba"])
def test_peers_start_in_any_order(cluster, order):
    scene = broadcast(cluster, LARGE, "b0", cluster.topology(**GATEWAY))
    attempt = scene.attempt()
    for node in order:
        attempt.start(node)
        time.sleep(0.05)
    attempt.succeed()
    scene.check()


@pytest.mark.parametrize(("register", "shapes"), [(64, {"w": (4, 8)}), (1 << 19, LARGE)])
def test_a_slot_is_not_reused_under_a_slow_reader(cluster, register, shapes):
    star = {"a": "ac", "b": "cb", "d": "cd", "c": "ac cb cd"}
    scene = broadcast(cluster, shapes, "b0 d0", cluster.topology(RegisterSet((register,)), **star))
    attempt = scene.attempt()
    attempt.start("acb")
    time.sleep(0.3)
    attempt.start("d")
    attempt.succeed()
    scene.check()


def test_a_source_may_be_overwritten_the_moment_it_is_done(cluster):
    scene = broadcast(cluster, LARGE, "b0")
    attempt = scene.attempt()
    attempt.start()
    attempt.wait("a")
    scene.sources[0].fill()
    attempt.succeed()
    scene.destinations[0].check(random_bits)


def test_a_small_copy_passes_a_large_one_that_is_held_up(cluster):
    modest = cluster.topology(RegisterSet((1 << 19,)), **GATEWAY)
    large = broadcast(cluster, LARGE, "b0", modest, "-large")
    small = broadcast(cluster, {"w": (8, 8)}, "c0", modest, "-small")
    held_up = large.attempt()
    held_up.start("ac")
    quick = small.attempt(beside=held_up)
    quick.start()
    quick.succeed()
    small.check()
    held_up.start()
    held_up.succeed()
    large.check()


def test_copies_in_opposite_directions_at_once(cluster):
    modest, scenes = cluster.topology(RegisterSet.uniform(2, 1 << 19)), []
    for one, other in ("ab", "ba"):
        source = split(cluster, f"from-{one}", f"{one}0 {one}1", LARGE, 0)
        destination = split(cluster, f"to-{other}", f"{other}0 {other}1", LARGE, 1)
        scenes.append(Scene(cluster, source, [destination], random_bits, modest))
    first = scenes[0].attempt()
    second = scenes[1].attempt(beside=first)
    for attempt in (first, second):
        attempt.start()
    for attempt, scene in zip((first, second), scenes, strict=True):
        attempt.succeed()
        scene.check()


def test_a_waiting_run_names_its_peer_and_ends_on_abort(cluster):
    scene = broadcast(cluster, {"w": (8, 8)}, "b0")
    attempt = scene.attempt()
    attempt.start("b")
    until(lambda: [each.waiting_for for each in attempt.progress("b")] == [(cluster.device("a0"),)])
    attempt.abort()
    (outcome,) = attempt.wait()
    assert outcome.error is not None and outcome.written == 0
    assert attempt.progress("b") == []
    scene.destinations[0].check()
    scene.run_and_check()


@pytest.mark.parametrize("delay", [0, 0.002, 0.01])
def test_no_byte_moves_after_an_abort_and_the_next_attempt_works(cluster, delay):
    scene = broadcast(cluster, LARGE, "b0 b1 a1", cluster.topology(**GATEWAY), chunk_size=1 << 16)
    attempt = scene.attempt()
    attempt.start()
    time.sleep(delay)
    attempt.abort()
    attempt.wait()
    for rank in scene.destinations:
        rank.fill()
    time.sleep(0.1)
    for rank in scene.destinations:
        rank.check()
    scene.run_and_check()


def test_what_an_abandoned_attempt_sent_never_lands(cluster):
    scene = broadcast(cluster, {"w": (8, 8)}, "b0")
    scene.sources[0].fill(lambda name, holding: random_bits("older", holding))
    abandoned = scene.attempt()
    abandoned.start("a")
    time.sleep(0.1)
    abandoned.abort("a")
    abandoned.wait()
    scene.sources[0].fill(random_bits)
    scene.run_and_check()


def test_one_of_two_receivers_fails_and_every_worker_ends(cluster):
    scene = broadcast(cluster, LARGE, "b0 d0", cluster.topology(**GATEWAY))
    attempt = scene.attempt()
    attempt.start("bcd")
    attempt.abort("d")
    assert attempt.wait("d")[0].error is not None
    attempt.start("a")
    attempt.abort()
    attempt.wait()
    scene.destinations[1].check()
    scene.run_and_check()


def test_a_peer_that_is_gone_is_named(cluster):
    scene = broadcast(cluster, LARGE, "d0")
    scene.run_and_check()
    attempt = scene.attempt()
    cluster.stop(cluster.device("d0"))
    scene.copy.workers.pop(cluster.worker(cluster.device("d0")))
    attempt.start()
    (outcome,) = attempt.wait()
    assert isinstance(outcome.error, LinkError) and outcome.error.node == "d"
    broadcast(cluster, LARGE, "d0", name="-again").run_and_check()


def test_a_run_goes_on_after_its_plan_is_unloaded(cluster):
    scene = broadcast(cluster, LARGE, "b0")
    attempt = scene.attempt()
    attempt.start()
    for backend in scene.copy.workers.values():
        backend.unload(scene.copy.id)
    attempt.succeed()
    scene.check()


def test_a_plan_follows_memory_that_was_replaced(cluster):
    shapes = {"w": (8, 8)}
    for device in ("a0", "b0"):
        scene = broadcast(cluster, shapes, device)
        scene.run_and_check()
        (old,), name = scene.destinations, f"to-{device}"
        old.fill()
        scene.sets[name] = scene.destinations = cluster.attach(split(cluster, name, device, shapes))
        scene.run_and_check()
        old.check()


def test_registers_that_really_are_tiny(platform):
    cluster = Cluster(platform, RegisterSet((64,)))
    try:
        broadcast(cluster, {"w": (5, 8), "v": (2, 32)}, "c0").run_and_check()
    finally:
        cluster.close()
