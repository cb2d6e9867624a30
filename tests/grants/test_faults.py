"""A peer or the coordinator is lost while a granted copy runs. `make chaos` tries more ways."""

import time

import numpy as np
import pytest

import tensorway as tw
from rigs.caches import await_grant
from rigs.faults import DEADLINE, PAIR, SLOWLY, FaultyCluster, fails, unique, wait_until_copying
from rigs.sets import WAIT, waits_for

POOL, REUSED = (16384, 1024), 0xDEADBEEF


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with FaultyCluster(tmp_path_factory.mktemp("grants"), PAIR) as cluster:
        yield cluster


@pytest.fixture
def pair(cluster):
    """A function to start a granted copy from either node, the two caches, and decode's pages."""
    clients = {node: cluster.client(node) for node in ("trainer", "serve")}
    arrays = [client.empty(POOL, np.uint32) for client in clients.values()]
    arrays[0][1:] = 1
    caches = [
        client.attach(unique("pages"), {"kv": tw.Shard(a, dims=("page", "slot"))}, versioned=False)
        for client, a in zip(clients.values(), arrays, strict=True)
    ]

    def copy(node, pages, **options):
        sides = (cache.select(page=pages) for cache in caches)
        return clients[node].copy(*sides, hints=SLOWLY, **options)

    with cluster.control() as control:
        for node in clients:
            await_grant(control, caches[1].name, lambda node=node: copy(node, [0]).wait(WAIT))
    yield copy, *caches, arrays[1]
    cluster.end_test()


@pytest.mark.parametrize(
    ("act", "part", "victim", "requester"),
    [
        ("cancel", None, None, "trainer"),
        ("freeze", "node", "serve", "trainer"),
        ("kill", "agent", "trainer", "serve"),
    ],
)
def test_no_page_is_written_once_a_failed_granted_copy_is_done(
    cluster, pair, act, part, victim, requester
):
    copy, _, _, pages = pair
    wait_until_copying(running := copy(requester, range(POOL[0])), pages)
    if act == "cancel":
        running.cancel()
    else:
        cluster.inject(act, part, victim)
    fails(running, f"node {victim} was lost" if victim else "cancelled")
    pages[...] = REUSED
    cluster.undo_faults()
    time.sleep(DEADLINE / 10)
    assert (pages == REUSED).all()


def test_a_dead_coordinator_stops_no_granted_copy_until_the_lease_ends(cluster, pair):
    copy, prefill, decode, pages = pair
    waits_for(never := copy("serve", [3], tag="never", when_ready=True), "has not said")
    cluster.inject("kill", "coordinator")
    # One page travels in a message, and so many as these go through the workers.
    for tag, wanted in (("small", [1]), ("large", range(10, 60))):
        copy("serve", wanted, tag=tag, when_ready=True)
        prefill.ready(tag)
        decode.arrival(tag).wait(WAIT)
        assert pages[wanted].all()
    fails(never, "has lost the coordinator")
    assert not pages[3].any()
