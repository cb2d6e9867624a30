"""Attaches whole NumPy tensors as sharded sets, with every rank in the test's own process."""

import time

import numpy as np
import pytest

import tensorway as tw

WAIT = 60


def chunk(size, parts, index):
    step = -(-size // parts)
    return slice(min(index * step, size), min((index + 1) * step, size))


class AttachedSet:
    """`ranks` ranks that split each of `wholes` along `dim`. They start as zeros."""

    def __init__(self, client, name, wholes, ranks=1, dim=0, dtype=None, shared=True, **options):
        self.name, self.arrays, self.handles, self._slices = name, [], [], []
        for rank in range(ranks):
            arrays, slices, shards = {}, {}, {}
            for key, whole in wholes.items():
                slices[key] = (slice(None),) * dim + (chunk(whole.shape[dim], ranks, rank),)
                make = client.empty if shared else np.zeros
                arrays[key] = make(whole[slices[key]].shape, dtype or whole.dtype)
                offset = [slices[key][dim].start if d == dim else 0 for d in range(whole.ndim)]
                shards[key] = tw.Shard(arrays[key], whole.shape, offset)
            self.arrays.append(arrays)
            self._slices.append(slices)
            self.handles.append(client.attach(name, shards, rank=rank, world_size=ranks, **options))

    def fill(self, rank, wholes):
        for key, array in self.arrays[rank].items():
            array[...] = wholes[key][self._slices[rank][key]]

    def write(self, version, wholes):
        for rank, handle in enumerate(self.handles):
            with handle.write(version, timeout=WAIT):
                self.fill(rank, wholes)

    def start_pull(self, source, **options):
        return [handle.pull(getattr(source, "name", source), **options) for handle in self.handles]

    def pull(self, source, **options):
        results = [transfer.wait(WAIT) for transfer in self.start_pull(source, **options)]
        return results[0]

    def check(self, version, wholes):
        for rank, handle in enumerate(self.handles):
            with handle.read(timeout=WAIT) as held:
                assert held == version
                for key, array in self.arrays[rank].items():
                    expected = wholes[key][self._slices[rank][key]].astype(array.dtype)
                    assert array.tobytes() == expected.tobytes(), (self.name, rank, key)

    def close(self):
        for handle in self.handles:
            handle.close()


def weights(seed, shapes=((8, 6), (5, 7))):
    random = np.random.default_rng(seed)
    return {f"w{n}": random.standard_normal(shape, np.float32) for n, shape in enumerate(shapes)}


def waits_for(transfer, words):
    """Asserts that the transfer stays pending, and in time gives `words` as the reason."""
    until, reason = time.monotonic() + WAIT, ""
    while words not in reason:
        assert time.monotonic() < until, reason
        with pytest.raises(tw.WaitTimeoutError) as caught:
            transfer.wait(0.02)
        reason = str(caught.value)
