"""Measures speed and memory on a real GPU, through real daemons.

The baselines are the driver's own memcpy, a loop of torch copies, and bare NCCL.
"""

import contextlib
import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tensorway as tw
from benchmarks.support.report import Result, best_seconds, show
from rigs.gpu.remote import Remote
from tensorway.backends.gpu.nccl.communicator import Communicator, make_unique_id
from tensorway.core.cluster.topology import Device, Node
from tensorway.core.tensors.dtypes import DType
from tensorway.memory.cuda import DeviceBuffer
from tensorway.memory.cuda_driver import call, on_device, ordinal_of, poll, primary_context
from tensorway.nodeagent.hardware.gpus import find_gpus, worker_environment

MIB = 1 << 20
TIMEOUT = 120
ROW_RANKS, COLUMN_RANKS, PAGES = 4, 2, 256
BFLOAT16 = DType.bfloat16.numpy


@dataclass(frozen=True)
class Sizes:
    """Llama 2 7B's weights, and a KV cache of 8 heads in pages of 16 tokens."""

    layers: int = 32
    hidden: int = 4096
    feed_forward: int = 11008
    vocabulary: int = 32000
    page: tuple = (2, 16, 8, 128)
    message: int = 512 * MIB
    rounds: int = 7

    def weights(self, layers):
        wide, narrow = (self.feed_forward, self.hidden), (self.hidden, self.feed_forward)
        layer = [(self.hidden, self.hidden)] * 4 + [wide, wide, narrow]
        shapes = [(self.vocabulary, self.hidden)] * 2 + layer * layers
        return {f"w{number}": shape for number, shape in enumerate(shapes)}


@dataclass(frozen=True)
class Array:
    buffer: DeviceBuffer
    offset: int
    shape: tuple
    dtype = BFLOAT16

    @property
    def __cuda_array_interface__(self):
        data = (self.buffer.address + self.offset, False)
        return {"shape": self.shape, "typestr": "<u2", "data": data, "version": 3}


class Arena:
    """Arrays one after another in one allocation, so that a single memcpy covers them."""

    def __init__(self, uuid, size, is_random=False):
        self.buffer, self._used = DeviceBuffer.allocate(uuid, size), 0
        block = np.random.default_rng(0).integers(0, 256, min(size, 16 * MIB + 2), np.uint8)
        for offset in range(0, size if is_random else 0, len(block)):
            self.buffer.write(offset, block[: size - offset])

    def take(self, shape):
        array = Array(self.buffer, self._used, tuple(shape))
        self._used += 2 * math.prod(shape)
        return array


def memcpy(target, source, size):
    with on_device(target.buffer.uuid):
        call("cuMemcpyDtoDAsync", target.buffer.address, source.buffer.address, size, 0)
        call("cuStreamSynchronize", 0)


def free_memory(uuid):
    with on_device(uuid):
        return call("cuMemGetInfo")[0]


def attach_split(stack, client, name, arena, shapes, dim, ranks):
    """Returns each rank's arrays."""
    arrays = []
    for rank in range(ranks):
        shards = {}
        for tensor, shape in shapes.items():
            extent = [n // ranks if d == dim else n for d, n in enumerate(shape)]
            offset = [rank * n if d == dim else 0 for d, n in enumerate(extent)]
            shards[tensor] = tw.Shard(arena.take(extent), shape, offset)
        place = {"rank": rank, "world_size": ranks, "versioned": False}
        stack.enter_context(client.attach(name, shards, **place))
        arrays.append({tensor: shard.data for tensor, shard in shards.items()})
    return arrays


def torch_loop(rows, columns):
    """Returns the baseline that copies with torch, or None if torch cannot use the GPU."""
    try:
        import torch
    except ImportError:
        return None
    if not torch.cuda.is_available():
        return None
    device = f"cuda:{ordinal_of(rows[0]['w0'].buffer.uuid)}"

    def tensor(array):
        stop = array.offset + 2 * math.prod(array.shape)
        whole = torch.as_tensor(array.buffer, device=device)
        return whole[array.offset : stop].view(torch.bfloat16).view(array.shape)

    pieces = [
        (tensor(target[name]).chunk(ROW_RANKS)[row], tensor(array).chunk(COLUMN_RANKS, 1)[column])
        for row, source in enumerate(rows)
        for column, target in enumerate(columns)
        for name, array in source.items()
    ]

    def run():
        for target, source in pieces:
            target.copy_(source)
        torch.cuda.synchronize(device)

    return run


def reshard(client, uuid, sizes):
    def size_of(layers):
        return 2 * sum(map(math.prod, sizes.weights(layers).values()))

    room = 0.45 * free_memory(uuid)
    layers = max([1, *(n for n in range(sizes.layers + 1) if size_of(n) <= room)])
    shapes, size = sizes.weights(layers), size_of(layers)
    source, target = Arena(uuid, size, is_random=True), Arena(uuid, size)
    with contextlib.ExitStack() as stack:
        rows = attach_split(stack, client, "rows", source, shapes, 0, ROW_RANKS)
        columns = attach_split(stack, client, "columns", target, shapes, 1, COLUMN_RANKS)
        client.copy("rows", "columns", verify=True).wait(TIMEOUT)
        rivals = {
            "ours": lambda: client.copy("rows", "columns").wait(TIMEOUT),
            "memcpy": lambda: memcpy(target, source, size),
        }
        if loop := torch_loop(rows, columns):
            rivals["torch"] = loop
        best = best_seconds(rivals, sizes.rounds)
    detail = f"{layers} layers, {size / 1e9:.1f} GB at {size / best['ours'] / 1e9:.0f} GB/s"
    name = "Row to column reshard on one GPU, against"
    yield Result(f"{name} memcpy", best["memcpy"] / best["ours"], at_least=0.85, detail=detail)
    if "torch" in best:
        yield Result(f"{name} torch copy_", best["torch"] / best["ours"], at_least=1.5)
    else:
        print("Skipped the comparison with torch, which cannot use a GPU here.")


def scattered_pages(client, uuid, sizes):
    shape, dims = (4 * PAGES, *sizes.page), ("page", "kv", "token", "head", "dim")
    pool, size = (2 * sizes.layers * n * math.prod(sizes.page) for n in (shape[0], PAGES))
    arenas = {"prefill": Arena(uuid, pool, is_random=True), "decode": Arena(uuid, pool)}
    order = np.random.default_rng(0).permutation(shape[0]).reshape(4, PAGES).tolist()

    def start(part, tensors=None):
        reads, writes = (client.tensors(name).select(tensors) for name in arenas)
        return client.copy(reads.select(page=order[part]), writes.select(page=order[~part]))

    def last_page(name, part):
        page = 2 * math.prod(sizes.page)
        return arenas[name].buffer.read(pool - (shape[0] - order[part][-1]) * page, page)

    with contextlib.ExitStack() as stack:
        for name, arena in arenas.items():
            layers = {f"l{n}": tw.Shard(arena.take(shape), dims=dims) for n in range(sizes.layers)}
            stack.enter_context(client.attach(name, layers, versioned=False))
        start(0).wait(TIMEOUT)
        np.testing.assert_array_equal(last_page("decode", ~0), last_page("prefill", 0))
        rivals = {
            "one": lambda: start(0).wait(TIMEOUT),
            "layer": lambda: start(0, "l0").wait(TIMEOUT),
            "four": lambda: [each.wait(TIMEOUT) for each in [start(n) for n in range(4)]],
            "memcpy": lambda: memcpy(arenas["decode"], arenas["prefill"], size),
        }
        best = best_seconds(rivals, 3 * sizes.rounds)
    detail = f"{size / MIB:.0f} MiB in {best['one'] * 1e3:.2f} ms, from request to reply"
    name = f"{PAGES} scattered KV pages, against memcpy"
    yield Result(name, best["memcpy"] / best["one"], at_least=0.7, detail=detail)
    yield Result(f"{name}, four requests at once", 4 * best["memcpy"] / best["four"])
    detail = "nearly all of it is the request's own cost"
    yield Result(
        f"{PAGES} scattered KV pages of one layer", best["layer"] * 1e3, "ms", detail=detail
    )


_bare = {}


def bare_join(uuid, size, unique_id, is_sender):
    call("cuCtxSetCurrent", primary_context(uuid))
    communicator = Communicator(is_sender)
    communicator.join(unique_id)
    assert poll(communicator.is_idle, TIMEOUT)
    _bare.update(end=communicator, stream=call("cuStreamCreate", 1))
    _bare["buffer"] = DeviceBuffer.allocate(uuid, size)
    bare_transfer(1)  # NCCL connects on the first operation


def bare_transfer(size):
    _bare["end"].post([(_bare["buffer"].address, size)], int(_bare["stream"]))
    assert poll(_bare["end"].is_idle, TIMEOUT)
    call("cuStreamSynchronize", _bare["stream"])


def bare_nccl(stack, uuids, size):
    """One send and its receive, between two processes with the workers' own NCCL settings."""
    ends = []
    for number, uuid in enumerate(uuids):
        node = Node(f"bare-{number}", (Device("cuda:0", uuid=uuid),))
        environment = worker_environment(node, node.devices[0], "127.0.0.1")
        ends.append(stack.enter_context(Remote(environment)))
    unique_id = ends[0].call(make_unique_id)
    pairs = zip(ends, uuids, (True, False), strict=True)
    for joined in [
        end.start(bare_join, uuid, size, unique_id, sends) for end, uuid, sends in pairs
    ]:
        joined.result(TIMEOUT)

    def transfer():
        for each in [end.start(bare_transfer, size) for end in ends]:
            each.result(TIMEOUT)

    return transfer


def between_agents(clients, uuids, sizes):
    with contextlib.ExitStack() as stack:
        for name, size in (("small", sizes.message // 16), ("large", sizes.message)):
            for client, uuid, side in zip(clients, uuids, ("from", "to"), strict=True):
                array = Arena(uuid, size, is_random=side == "from").take((size // 2,))
                stack.enter_context(client.attach(f"{name}-{side}", {"w": array}, versioned=False))
        clients[0].copy("small-from", "small-to", verify=True).wait(TIMEOUT)
        before = least = sum(map(free_memory, set(uuids)))
        transfer = clients[0].copy("large-from", "large-to")

        def sample():
            nonlocal least
            is_done, least = transfer.done(), min(least, sum(map(free_memory, set(uuids))))
            return is_done

        poll(sample, TIMEOUT)
        transfer.wait(0)
        rivals = {
            "ours": lambda: clients[0].copy("large-from", "large-to").wait(TIMEOUT),
            "bare": bare_nccl(stack, uuids, sizes.message),
        }
        best = best_seconds(rivals, sizes.rounds)
    detail = (
        f"{sizes.message / best['ours'] / 1e9:.1f} GB/s, over sockets, on {len(set(uuids))} GPU(s)"
    )
    name = "Between two agents, against bare NCCL"
    yield Result(name, best["bare"] / best["ours"], at_least=0.9, detail=detail)
    name, detail = "More GPU memory for 16 times the bytes", "the driver allocates 2 MiB at a time"
    yield Result(name, (before - least) / MIB, "MiB", at_most=4, detail=detail)


def main(sizes=None) -> list[Result]:
    if not (gpus := find_gpus()):
        print("Skipped the GPU benchmarks: this machine has no GPU, so nothing was measured.")
        return []
    sizes, chosen = sizes or Sizes(), {"one": gpus[0], "two": gpus[:2][-1]}
    uuids = [gpu.uuid for gpu in chosen.values()]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        path = Path(folder, "cluster.yaml")
        networks = {"default": "400Gbit"}
        nodes = {
            node: {"devices": [gpu.name], "networks": networks} for node, gpu in chosen.items()
        }
        path.write_text(json.dumps({"nodes": nodes}))
        cluster = stack.enter_context(tw.LocalCluster(path))
        clients = [stack.enter_context(tw.connect(cluster.socket(node))) for node in chosen]
        return [
            *reshard(clients[0], uuids[0], sizes),
            *scattered_pages(clients[0], uuids[0], sizes),
            *between_agents(clients, uuids, sizes),
        ]


if __name__ == "__main__":
    from benchmarks import gpu  # other processes find its functions by this name

    if results := gpu.main():
        show(results)
