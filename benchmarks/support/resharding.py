"""The copy that `reshard` times: four row shards to two column shards.

The released Tensorway runs this module too, so it uses only that release's documented API.
"""

import contextlib
import secrets
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

import tensorway as tw
from benchmarks.support.timing import Timer

CLUSTER = """
registers: {count: 4, size: 8MiB}
nodes:
  trainer: {devices: [cpu:0, cpu:1, cpu:2, cpu:3], networks: {east: 25Gbit}}
  gateway: {devices: [cpu:0], networks: {east: 25Gbit, west: 25Gbit}}
  near: {devices: [cpu:0, cpu:1], networks: {east: 25Gbit}}
  decode: {devices: [cpu:0, cpu:1, cpu:2, cpu:3], networks: {east: 25Gbit}}
  far: {devices: [cpu:0, cpu:1], networks: {west: 25Gbit}}
"""
TIMEOUT = 120

Weights = Mapping[str, np.ndarray]


def chunk_slices(shape: tuple[int, ...], dim: int, rank: int, ranks: int) -> tuple[slice, ...]:
    """Cuts as `torch.chunk` does. Every rank holds all of a tensor that lacks the dimension."""
    slices = [slice(0, size) for size in shape]
    if dim < len(shape):
        step = -(-shape[dim] // ranks)
        slices[dim] = slice(min(rank * step, shape[dim]), min((rank + 1) * step, shape[dim]))
    return tuple(slices)


def same_bits(one: np.ndarray, other: np.ndarray) -> bool:
    return np.array_equal(one.view(f"u{one.itemsize}"), other.view(f"u{other.itemsize}"))


def many_small_tensors() -> Weights:
    values = np.random.default_rng(0).integers(0, 1 << 16, (10_000, 8, 256), np.uint16)
    return {f"t{number}": tensor for number, tensor in enumerate(values)}


@contextlib.contextmanager
def local_cluster() -> Iterator[tw.LocalCluster]:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "cluster.yaml")).write_text(CLUSTER)
        with tw.LocalCluster(file, env={"TENSORWAY_TOKEN": secrets.token_hex()}) as cluster:
            yield cluster


class ShardedSet:
    """A tensor set that is split along `dim`. Any `others` take ranks in turn with `client`."""

    def __init__(
        self, client: tw.Client, weights: Weights, dim: int, ranks: int, *others: tw.Client
    ) -> None:
        clients = [client, *others]
        self.name = f"set-{secrets.token_hex(4)}"
        self.ranks, self._shards = [], []
        for rank in range(ranks):
            client, shards = clients[rank % len(clients)], {}
            for name, whole in weights.items():
                slices = chunk_slices(whole.shape, dim, rank, ranks)
                data = client.empty(whole[slices].shape, whole.dtype)
                shards[name] = tw.Shard(data, whole.shape, [each.start for each in slices])
                self._shards.append((data, whole[slices]))
            place = {"rank": rank, "world_size": ranks, "device": f"cpu:{rank}"}
            self.ranks.append(client.attach(self.name, shards, **place))

    def fill(self) -> None:
        for data, expected in self._shards:
            data[...] = expected

    def check(self) -> None:
        if not all(same_bits(data, expected) for data, expected in self._shards):
            raise RuntimeError("a destination does not hold the source's bytes")


@contextlib.contextmanager
def resharding(cluster: tw.LocalCluster, weights: Weights, node: str) -> Iterator[Timer]:
    """Yields a timer that copies a new version to `node`. The copy is already planned."""
    with tw.connect(cluster.socket("trainer")) as near, tw.connect(cluster.socket(node)) as far:
        source, destination = ShardedSet(near, weights, 0, 4), ShardedSet(far, weights, 1, 2)
        source.fill()
        versions = iter(range(1, 1 << 30))

        def copy() -> float:
            version = next(versions)
            for rank in source.ranks:
                with rank.write(version):
                    pass
            # Give the coordinator time to hear of the version.
            time.sleep(0.005)
            started = time.perf_counter()
            transfer = far.copy(source.name, destination.name, version)
            transfer.wait(TIMEOUT)
            seconds = time.perf_counter() - started
            if transfer.result.bytes < sum(whole.nbytes for whole in weights.values()):
                raise RuntimeError("the copy did not move every byte")
            return seconds

        copy()
        yield copy
        destination.check()


def save_weights(weights: Weights, file: str) -> None:
    """Saves bfloat16 weights as integers, because NumPy's files cannot name that dtype."""
    np.savez(file, **{name: whole.view(np.uint16) for name, whole in weights.items()})


@contextlib.contextmanager
def release_cases(weights_file: str) -> Iterator[dict[str, Timer]]:
    """Yields the copies to time on both releases. The file comes from `save_weights`."""
    with np.load(weights_file) as saved:
        model = {name: saved[name].view(ml_dtypes.bfloat16) for name in saved}
    small = many_small_tensors()
    cases = {
        "Inside one node": (model, "trainer"),
        "Between agents": (model, "near"),
        "Through a relay": (model, "far"),
        "10,000 tensors inside one node": (small, "trainer"),
        "10,000 tensors between agents": (small, "near"),
    }
    with local_cluster() as cluster, contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(resharding(cluster, *case)) for name, case in cases.items()
        }
