"""One slow or absent party holds up only what needs it."""

import threading
from itertools import pairwise

import numpy as np
import pytest

import tensorway as tw
from rigs.sets import WAIT, AttachedSet, waits_for, weights

ONE = weights(1)


@pytest.mark.parametrize("node", ["serve", "gateway"])
def test_a_hanging_after_holds_up_no_other_replica_of_the_broadcast(connect, unique, node):
    policy = AttachedSet(connect("trainer"), unique("policy"), ONE)
    slow = AttachedSet(connect(node), unique("slow"), ONE)
    quick = AttachedSet(connect("serve"), unique("quick"), ONE, ranks=2)
    leave = threading.Event()
    (hanging,) = slow.start_pull(policy, version=1, after=lambda: leave.wait(WAIT))
    pulls = quick.start_pull(policy, version=1)
    for each in (hanging, *pulls):
        waits_for(each, "has not written")
    policy.write(1, ONE)
    assert pulls[0].wait(WAIT).bytes == 2 * sum(each.nbytes for each in ONE.values())
    quick.check(1, ONE)
    policy.write(2, weights(2))
    quick.pull(policy)
    quick.check(2, weights(2))
    assert not hanging.done()
    leave.set()
    slow.check(1, ONE)


def test_more_plans_at_once_than_an_agent_keeps_all_run(connect, unique):
    values = {f"w{n}": np.full(2, n, np.float32) for n in range(270)}
    policy = AttachedSet(connect("trainer"), unique("policy"), values)
    gateway, pulls = connect("trainer"), {}
    for name in values:
        array = gateway.empty(2, "float32")
        pulls[name] = (
            array,
            gateway.attach(unique(name), {name: array}).pull(policy.name, tensors=name),
        )
    policy.write(1, values)
    for name, (array, pull) in pulls.items():
        pull.wait(WAIT)
        np.testing.assert_array_equal(array, values[name])


def test_slow_staggered_replicas_all_advance_and_no_pull_fails(connect, unique):
    def values(version):
        return {"w": np.full((64, 1024), version, np.float32)}

    policy = AttachedSet(connect("trainer"), unique("policy"), values(0), ranks=2, snapshots=2)
    policy.write(0, values(0))
    got = {}

    def follow(replica, chunk):
        # Tiny chunks make a copy last for many of the trainer's steps. They differ, so that no two
        # replicas share a broadcast.
        versions = [-1]
        for _ in range(3):
            result = replica.pull(
                policy, min_version=versions[-1] + 1, hints=tw.Hints(chunk_size=chunk)
            )
            replica.check(result.version, values(result.version))
            versions.append(result.version)
        got[chunk] = versions[1:]

    threads = [
        threading.Thread(
            target=follow,
            args=(AttachedSet(connect("serve"), unique(f"r{n}"), values(0)), 128 + 8 * n),
        )
        for n in range(3)
    ]
    for thread in threads:
        thread.start()
    step = 0
    while any(thread.is_alive() for thread in threads):
        step += 1
        policy.write(step, values(step))
        threads[step % 3].join(0.005)
    assert len(got) == 3
    assert any(later - earlier > 2 for each in got.values() for earlier, later in pairwise(each))


def cache(client, name, fill):
    array = client.empty((4, 2), "float32")
    array[...] = fill
    return array, client.attach(name, {"k": tw.Shard(array, dims=("page", "x"))}, versioned=False)


@pytest.mark.parametrize("when", ["before the first", "after it has gone", "when ready"])
def test_a_page_copy_reads_a_later_cache_only_if_that_one_is_ready(connect, unique, when):
    trainer, serve, name = connect("trainer"), connect("serve"), unique("prefill")
    pages, decode = cache(serve, unique("decode"), 0)
    if when != "before the first":
        _, old = cache(trainer, name, 1)
        old.ready("r")
        old.close()
    options = {"tag": "r", "when_ready": when == "when ready"}
    copy = trainer.copy(trainer.tensors(name).select(page=[0]), decode.select(page=[1]), **options)
    _, new = cache(trainer, name, 7)
    if when == "after it has gone":
        with pytest.raises(tw.TensorwayError, match="has detached"):
            copy.wait(WAIT)
        assert not pages.any()
        return
    if when == "when ready":
        waits_for(copy, "has not said 'r' is ready")
        new.ready("r")
    copy.wait(WAIT)
    assert pages[:, 0].tolist() == [0, 7, 0, 0]
