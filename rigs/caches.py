"""Paged caches with a NumPy oracle, and ways to tell whether their copies go under a grant."""

import contextlib

import numpy as np

import tensorway as tw
from rigs.commands import eventually
from rigs.sets import WAIT

DIMS = ("page", "head", "token", "dim")


class Cache:
    """A paged cache over `ranks` ranks. `whole` is the oracle, always in the order of DIMS."""

    def __init__(
        self, client, name, ranks, pages, *, heads=4, dims=DIMS, seed=0, dim=6, tokens=3, layers=2
    ):
        shape = (layers, pages, heads, tokens, dim)
        values = np.random.default_rng(seed).integers(0, 2**31, shape, np.int32)
        self.whole = {f"layer.{n}": layer for n, layer in enumerate(values)}
        self.name, self.client, self.handles, self._parts = name, client, [], []
        devices = len(client._connection.node.devices)
        order = [DIMS.index(each) for each in dims]
        for rank in range(ranks):
            first = rank * heads // ranks
            own = slice(first, max(first + 1, (rank + 1) * heads // ranks))
            shards = {}
            for key, whole in self.whole.items():
                local = client.empty(whole[:, own].transpose(order).shape, np.int32)
                self._parts.append((key, own, local.transpose(np.argsort(order))))
                offset = [first if each == "head" else 0 for each in dims]
                shards[key] = tw.Shard(local, whole.transpose(order).shape, offset, dims)
            options = {"rank": rank, "world_size": ranks, "device": f"cpu:{rank % devices}"}
            self.handles.append(client.attach(name, shards, versioned=False, **options))
        self.select = client.tensors(name).select
        self.store()

    def store(self):
        for key, own, local in self._parts:
            local[...] = self.whole[key][:, own]

    def expect(self, source, read, written, layers=None):
        for key in layers or self.whole:
            self.whole[key][written] = source.whole[key][read]

    def check(self):
        for key, own, local in self._parts:
            np.testing.assert_array_equal(local, self.whole[key][:, own])

    def ready(self, tag, **options):
        for handle in self.handles:
            handle.ready(tag, **options)

    def close(self):
        for handle in self.handles:
            handle.close()


def grants_into(control, name):
    return [grant for grant in control.status()["grants"] if grant["destination"] == name]


def await_grant(control, name, copy):
    """Repeats `copy()`, which waits for a copy into `name`, until one has gone under a grant.

    The coordinator lists every copy that it hears of, so this is the first that it does not list.
    """

    def last_listed():
        transfers = control.status()["transfers"]
        return [each["id"] for each in transfers if name in each["destinations"]][-1:]

    def is_unlisted():
        before = last_listed()
        copy()
        return last_listed() == before

    eventually(is_unlisted, WAIT)


@contextlib.contextmanager
def no_coordinator(control, name):
    """Asserts that the coordinator hears of no copy into `name` during the block."""

    def listed():
        return {
            each["id"] for each in control.status()["transfers"] if name in each["destinations"]
        }

    before = listed()
    yield
    assert listed() <= before
