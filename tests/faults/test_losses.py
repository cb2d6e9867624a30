"""An agent, a worker or a client is lost while bytes move."""

import time

import numpy as np
import pytest

import tensorway as tw
from rigs.faults import (
    CHUNK,
    DEADLINE,
    SHAPE,
    SLOWLY,
    FaultyCluster,
    fails,
    unique,
    unreadable,
    wait_until_copying,
    weights,
)
from rigs.sets import WAIT, waits_for

CLUSTER = """
nodes:
  trainer: {devices: [cpu:0]}
  serve: {devices: [cpu:0]}
  other: {devices: [cpu:0]}
"""
FAULTS = [
    ("kill", "agent"),
    ("freeze", "agent"),
    ("cut", "agent"),
    ("kill", "worker"),
    ("freeze", "worker"),
]
REUSED = 0xDEADBEEF
# A slow copy of this pool would last well past the deadline if nothing stopped it.
POOL = (16384, 1024)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with FaultyCluster(
        tmp_path_factory.mktemp("losses"), CLUSTER, proxied=["trainer", "serve"]
    ) as cluster:
        yield cluster


def attach_half(rig, node, name, rank):
    client = rig.client(node)
    array = client.empty((SHAPE[0] // 2, SHAPE[1]), np.uint32)
    shard = tw.Shard(array, SHAPE, (rank * len(array), 0), dims=("page", "slot"))
    return client.attach(name, {"w": shard}, rank=rank, world_size=2), array


@pytest.mark.parametrize("victim", ["trainer", "serve"])
@pytest.mark.parametrize(("act", "part"), FAULTS)
def test_a_fault_ends_the_pull_on_every_rank_and_is_named(rig, act, part, victim):
    policy, name = rig.group("trainer", "policy", version=1), unique("rollout")
    ranks = [attach_half(rig, node, name, rank) for rank, node in enumerate(("serve", "other"))]
    bystander, its_copy = rig.group("other", "bystander", version=5), rig.group("other", "copy")
    pulls = [handle.pull(policy.name, hints=SLOWLY) for handle, _ in ranks]
    wait_until_copying(pulls[0], ranks[0][1])

    rig.inject(act, part, victim)

    its_copy.pull(bystander)
    its_copy.check(5, weights(5))
    for pull, (handle, _) in zip(pulls, ranks, strict=True):
        fails(pull, victim)
        unreadable(handle)
    rig.undo_faults()
    if (act, part) != ("kill", "agent"):
        policy.write(2, weights(2))
        for pull in [handle.pull(policy.name) for handle, _ in ranks]:
            assert pull.wait(WAIT).version == 2
        assert np.array_equal(np.vstack([array for _, array in ranks]), weights(2)["w"])


def test_a_killed_rank_ends_the_pull_on_the_other(rig):
    policy, name = rig.group("trainer", "policy", version=1), unique("rollout")
    handle, array = attach_half(rig, "other", name, 0)
    victim = rig.remote("serve", name, rank=1, world_size=2)
    victim.call("pull", policy.name, None, False, CHUNK)
    wait_until_copying(pull := handle.pull(policy.name, hints=SLOWLY), array)
    victim.kill()
    fails(pull, f"rank 1 of {name}", "died")
    unreadable(handle)
    policy.write(2, weights(2))


@pytest.mark.parametrize(("act", "word"), [("kill", "died"), ("freeze", "frozen")])
def test_a_writer_lost_inside_write_fails_the_pull_that_waits_for_it(rig, act, word):
    name, rollout = unique("policy"), rig.group("serve", "rollout")
    writer = rig.remote("trainer", name)
    writer.call("hold", 1)
    (pull,) = rollout.start_pull(name, version=1)
    waits_for(pull, "still inside write")
    rig.signal(act, writer.pid)
    fails(pull, f"rank 0 of {name}", word)


def test_a_reader_frozen_inside_read_keeps_its_bytes_and_fails_only_its_own_copy(rig):
    policy, healthy = rig.group("trainer", "policy", version=1), rig.group("other", "healthy")
    reader = rig.remote("serve", name := unique("frozen"))
    client = rig.client("trainer")
    client.copy(policy.name, name).wait(WAIT)
    reader.call("hold")
    rig.signal("freeze", reader.pid)
    policy.write(2, weights(2))
    fails(client.copy(policy.name, [name, healthy.name]), f"rank 0 of {name}", "frozen")
    healthy.check(2, weights(2))
    rig.undo_faults()
    assert reader.call("read", WAIT) == 1
    assert reader.call("findings")["wrong"] == []


def test_a_client_frozen_before_it_took_staged_bytes_holds_no_version(rig):
    policy = rig.group("trainer", "policy", version=1)
    staged = rig.remote("serve", name := unique("staged"), staged=True)
    client = rig.client("trainer")
    rig.signal("freeze", staged.pid)
    fails(client.copy(policy.name, name), f"rank 0 of {name}", "frozen")
    rig.undo_faults()
    with pytest.raises(tw.TensorwayError, match="holds no version"):
        staged.call("read", WAIT)
    policy.write(2, weights(2))
    staged.call("pull", policy.name, 2)
    assert staged.call("read", WAIT) == 2
    assert staged.call("findings")["wrong"] == []


def test_a_worker_that_wakes_after_its_transfer_failed_changes_nothing_readable(rig):
    policy, rollout = rig.group("trainer", "policy", version=1), rig.group("serve", "rollout")
    client = rig.client("trainer")
    wait_until_copying(
        copy := client.copy(policy.name, rollout.name, hints=SLOWLY), rollout.arrays[0]["w"]
    )
    rig.inject("freeze", "node", "serve")
    fails(copy, "serve")
    policy.write(2, weights(2))
    rig.undo_faults()
    unreadable(rollout.handles[0])
    rollout.pull(policy)
    time.sleep(0.3)
    rollout.check(2, weights(2))


def test_a_verified_pull_finds_one_wrong_bit(rig):
    policy, rollout = rig.group("trainer", "policy", version=1), rig.group("serve", "rollout")
    array = rollout.arrays[0]["w"]
    (pull,) = rollout.start_pull(policy, verify=True, hints=SLOWLY)
    wait_until_copying(pull, array)
    array[np.flatnonzero(array[:, 1])[0], 1] ^= 1
    fails(pull, "verification failed", "'w'")
    unreadable(rollout.handles[0])
    assert rollout.pull(policy, verify=True).verified
    rollout.check(1, weights(1))


def test_a_pull_whose_source_dies_never_falls_back_to_an_older_version(rig):
    stale, rollout = rig.group("other", "stale"), rig.group("serve", "rollout")
    writer = rig.remote("trainer", name := unique("policy"))
    writer.call("write", 1, WAIT)
    stale.pull(name)
    writer.call("write", 2, WAIT)
    (pull,) = rollout.start_pull(name, hints=SLOWLY)
    wait_until_copying(pull, rollout.arrays[0]["w"])
    writer.kill()
    fails(pull, f"rank 0 of {name}", "died")


def attach_pages(rig, node, values):
    client = rig.client(node)
    array = client.empty(POOL, np.uint32)
    array[...] = values
    shard = tw.Shard(array, POOL, (0, 0), dims=("page", "slot"))
    return client.attach(unique("pages"), {"kv": shard}, versioned=False), array


@pytest.mark.parametrize(
    ("act", "part", "victim", "requester"),
    [
        ("cancel", None, None, "other"),
        ("freeze", "agent", "serve", "serve"),
        ("freeze", "worker", "serve", "other"),
        ("cut", "agent", "serve", "other"),
        ("freeze", "node", "trainer", "serve"),
        ("cut", "agent", "trainer", "trainer"),
        ("kill", "agent", "other", "other"),
        ("kill", "agent", None, "other"),
    ],
)
def test_no_page_is_written_once_a_failed_copy_is_done(rig, act, part, victim, requester):
    prefill, _ = attach_pages(rig, "trainer", 1)
    decode, pages = attach_pages(rig, "serve", 0)
    wanted = list(range(POOL[0]))[::-1]
    sides = prefill.select(page=wanted), decode.select(page=wanted)
    wait_until_copying(copy := rig.client(requester).copy(*sides, hints=SLOWLY), pages)
    if act == "cancel":
        copy.cancel()
    else:
        rig.inject(act, part, victim)
    fails(copy)
    pages[...] = REUSED
    time.sleep(DEADLINE / 8)
    rig.undo_faults()
    time.sleep(DEADLINE / 8)
    assert (pages == REUSED).all()
