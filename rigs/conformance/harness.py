"""Drives real backends as their workers would, with no coordinator or agent.

A platform supplies what differs between backends:

    device_counts: the number of devices of each node
    has_peer_access: whether its GPUs can read each other's memory
    device(node, number) -> "cpu:N" or "cuda:N"
    backend(config) -> a Backend, or a proxy for one in another process
    memory(device_id, size) -> .segment, .fds, .write(offset, uint8 array), .read(offset, size)
"""

import itertools
import random
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from tensorway.backends.factory import make_backend
from tensorway.backends.interface import BackendConfig
from tensorway.core.cluster.registers import RegisterSet
from tensorway.core.cluster.topology import Device, DeviceId, Membership, Node, Topology
from tensorway.core.limits import MAX_DIMS
from tensorway.core.plans.peer_reads import with_peer_sources
from tensorway.core.plans.problem import CopyProblem, Hints
from tensorway.core.plans.run import Endpoint, Picks, Run
from tensorway.core.tensors.memory_map import MemoryMap, Segment
from tensorway.memory.memfd import SharedBuffer
from tensorway.planner import plan_copy

TIMEOUT = 60
DEVICES = {"a": 2, "b": 2, "c": 1, "d": 1}
REGISTERS = RegisterSet.uniform(4, 1 << 20)
FILLER = 0xA5  # in every byte that is no shard's, and in destinations before a copy

_ids = itertools.count((1 << 63) + 1)


class HostMemory:
    def __init__(self, size):
        self._buffer = SharedBuffer.allocate(size)
        self.segment, self.fds = Segment(size), [self._buffer.fd]

    def write(self, offset, data):
        self._buffer.array()[offset : offset + len(data)] = data

    def read(self, offset, size):
        return self._buffer.array()[offset : offset + size].copy()


class HostPlatform:
    device_counts = DEVICES
    has_peer_access = True

    def device(self, node, number):
        return f"cpu:{number}"

    def backend(self, config):
        return make_backend(config)

    def memory(self, device, size):
        return HostMemory(size)


def dense(shape, itemsize):
    """A way to store a shard. Each returns its strides and the gap before it, in elements."""
    return [int(np.prod(shape[dim + 1 :])) for dim in range(len(shape))], 0


def transposed(shape, itemsize):
    return dense(shape[::-1], itemsize)[0][::-1], 0


def every_other(shape, itemsize):
    return [2 * stride for stride in dense([n + 1 for n in shape], itemsize)[0]], 1


def backwards(shape, itemsize):
    return [-stride for stride in dense(shape, itemsize)[0]], 0


def any_way(rng: random.Random):
    def store(shape, itemsize):
        strides, step = [0] * len(shape), rng.choice([1, 1, 1, 2])
        dims = list(reversed(range(len(shape))))
        for dim in rng.sample(dims, len(dims)) if rng.random() < 0.3 else dims:
            strides[dim] = step * rng.choice([1, 1, 1, 1, -1])
            step *= shape[dim] + rng.choice([0, 0, 1])
        return strides, rng.randrange(4)

    return store


class Rank:
    """One rank's memory, mapped in its backend. The test reads and writes it as a whole."""

    def __init__(self, cluster, layout, device, store):
        self.layout, self.device, self.id = layout, device, next(_ids) % (1 << 31)
        self._shards, size = [], 16
        for name, holding in layout.items():
            itemsize = holding.dtype.itemsize
            for box in holding.boxes:
                strides, gap = store(box.extent, itemsize)
                strides = [stride * itemsize for stride in strides]
                reach = [max(n - 1, 0) * s for n, s in zip(box.extent, strides, strict=True)]
                first = -(-size // 16) * 16 + gap * itemsize - sum(min(r, 0) for r in reach)
                size = first + sum(max(r, 0) for r in reach) + itemsize + 16
                self._shards.append((name, holding, box, first, strides))
        self.size, self.memory = size, cluster.platform.memory(device, size)
        rows = [strides + [0] * (MAX_DIMS - len(strides)) for *_, strides in self._shards]
        self.map = MemoryMap(
            (self.memory.segment,),
            np.zeros(len(rows), np.int32),
            np.array([shard[3] for shard in self._shards], np.int64),
            np.array(rows, np.int64).reshape(-1, MAX_DIMS),
        )
        self.fill()
        self._cluster, self.backends = cluster, set()
        self.map_on(device)

    def map_on(self, device):
        if (backend := self._cluster.backend(device)) not in self.backends:
            backend.map(self.id, self.layout, self.map, self.memory.fds)
            self.backends.add(backend)

    def image(self, whole=None):
        """Returns the bytes that the memory should hold, given `whole(name, holding)`."""
        image = np.full(self.size, FILLER, np.uint8)
        for name, holding, box, first, strides in self._shards if whole else ():
            if box.size and (tensor := whole(name, holding)) is not None:
                bits = f"u{holding.dtype.itemsize}"
                view = np.ndarray(box.extent, bits, image, first, strides)
                view[...] = np.asarray(tensor).view(bits)[box.slices]
        return image

    def fill(self, whole=None):
        self.memory.write(0, self.image(whole))

    def read(self):
        return self.memory.read(0, self.size)

    def check(self, whole=None):
        """Compares every byte, so it also finds one that was written between the shards."""
        found, expected = self.read(), self.image(whole)
        if not np.array_equal(found, expected):  # much quicker than the assertion below
            np.testing.assert_array_equal(found, expected, err_msg=str(self.device))


class Cluster:
    """Starts each backend when it is first needed, and keeps it from test to test."""

    def __init__(self, platform, registers=REGISTERS, **config):
        self.platform, self.registers, self._config = platform, registers, config
        self._backends, self._ranks, self._plans = {}, [], []

    def device(self, text):
        """Parses a short name: "a1" is the second device of node a."""
        return DeviceId(text[0], self.platform.device(text[0], int(text[1:] or 0)))

    def topology(self, registers=None, bandwidth=None, peer_access=False, **networks):
        """Returns a topology to plan for. `a="east west"` puts node a on those two networks.

        With `peer_access`, each node's GPUs read each other's memory, if the platform allows it.
        """
        nodes = []
        for name, count in self.platform.device_counts.items():
            names = [self.platform.device(name, number) for number in range(count)]
            devices = tuple(Device(each, registers or self.registers) for each in names)
            joined = networks.get(name, "default").split()
            memberships = tuple(Membership(net, bandwidth) for net in joined)
            gpus = tuple(device.name for device in devices if device.is_gpu)
            groups = (gpus,) if peer_access and self.platform.has_peer_access and gpus else ()
            nodes.append(Node(name, devices, memberships, peer_access=groups))
        return Topology(tuple(nodes))

    def worker(self, device):
        node = self.topology().node(device.node)
        hosts = tuple(each.name for each in node.devices if not each.is_gpu)
        return device.node, (device.name,) if device.is_gpu else hosts

    def backend(self, device):
        node, devices = key = self.worker(device)
        if key not in self._backends:
            config = BackendConfig(self.topology().node(node), devices, **self._config)
            self._backends[key] = self.platform.backend(config)
        return self._backends[key]

    def stop(self, device):
        """Closes a device's backend. A later use starts another, on a new port and empty."""
        self._backends.pop(self.worker(device)).close()

    def attach(self, layout, store=dense):
        pairs = zip(layout.ranks, layout.devices, strict=True)
        ranks = [Rank(self, rank, device, store) for rank, device in pairs]
        self._ranks += ranks
        return ranks

    def plan(self, problem, topology=None):
        topology = topology or self.topology()
        copy = Copy(self, topology, plan_copy(topology, problem))
        self._plans.append(copy)
        return copy

    def clear(self):
        for copy in self._plans:
            copy.unload()
        for rank in self._ranks:
            for backend in rank.backends.intersection(self._backends.values()):
                backend.unmap(rank.id)
        self._ranks, self._plans = [], []

    def close(self):
        while self._backends:
            self._backends.popitem()[1].close()


class Copy:
    """A plan, loaded on its workers."""

    def __init__(self, cluster, topology, plan):
        self.cluster, self.topology, self.plan = cluster, topology, plan
        self.id = next(_ids).to_bytes(16, "little")
        self.programs = [program for node in plan.nodes.values() for program in node.programs]
        self.workers = {cluster.worker(p.device): cluster.backend(p.device) for p in self.programs}
        self.attempts = []
        self._gpu_bindings = [
            (program.device, binding)
            for node in plan.nodes.values()
            for number, program in enumerate(node.programs)
            if program.device.is_gpu
            for binding in with_peer_sources(node, number).bindings
        ]
        for (node, _), backend in self.workers.items():
            backend.load(self.id, plan.nodes[node])

    def attempt(self, sets, source=None, destination=None, beside=None):
        """`sets` maps set names to ranks.

        The slots do not overlap those of the attempt `beside`.
        """
        for device, binding in self._gpu_bindings:
            sets[binding.set_name][binding.rank].map_on(device)
        slots = {}
        for program in self.programs:
            taken = beside.slots.get(program.device, ()) if beside else ()
            slots[program.device] = self.cluster.registers.place(program.slot_sizes, taken)
        run = Run(
            next(_ids),
            self.id,
            {(name, n): rank.id for name, ranks in sets.items() for n, rank in enumerate(ranks)},
            {},
            {
                (channel.peer, network): Endpoint("127.0.0.1", self._port(channel.peer))
                for program in self.programs
                for channel in program.channels
                for network in [channel.peer_network if channel.outgoing else channel.network]
            },
            source or Picks(),
            destination or Picks(),
        )
        self.attempts.append(Attempt(self, run, slots))
        return self.attempts[-1]

    def run(self, sets, **picks):
        attempt = self.attempt(sets, **picks)
        attempt.start()
        return attempt.succeed()

    def unload(self):
        for attempt in self.attempts:
            if not all(future.done() for future in attempt.outcomes.values()):
                attempt.abort()
                attempt.wait()
        for backend in self.workers.values():
            backend.unload(self.id)

    def _port(self, device):
        return self.cluster.backend(device).port


class Attempt:
    def __init__(self, copy, run, slots):
        self.copy, self.run, self.slots, self.outcomes = copy, run, slots, {}

    def start(self, nodes=None):
        """Starts the runs on `nodes`, such as "ab", or by default all that have not started."""
        for worker, backend in self.copy.workers.items():
            node, devices = worker
            if worker not in self.outcomes and (nodes is None or node in nodes):
                slots = {d.name: s for d, s in self.slots.items() if d.node == node}
                self.outcomes[worker] = future = Future()
                own = {name: slots[name] for name in devices if name in slots}
                backend.start(replace(self.run, slots=own), future.set_result)

    def abort(self, nodes=None):
        for (node, _), backend in self.copy.workers.items():
            if nodes is None or node in nodes:
                backend.abort(self.run.attempt)

    def progress(self, node):
        backends = [backend for (own, _), backend in self.copy.workers.items() if own == node]
        return [each for b in backends if (each := b.progress().get(self.run.attempt))]

    def wait(self, nodes=None):
        chosen = [f for (node, _), f in self.outcomes.items() if nodes is None or node in nodes]
        return [future.result(TIMEOUT) for future in chosen]

    def succeed(self):
        for outcome in (outcomes := self.wait()):
            if outcome.error is not None:
                raise outcome.error
        return outcomes

    def traffic(self):
        """Returns the bytes sent between nodes, by (sender, receiver)."""
        counted = {}
        for (node, _), future in self.outcomes.items():
            for (peer, _), size in future.result(TIMEOUT).sent.items():
                counted[node, peer] = counted.get((node, peer), 0) + size
        return counted


class Scene:
    """A source that holds `whole`, some destinations, and a plan between them."""

    def __init__(
        self, cluster, source, destinations, whole, topology=None, stores=(dense, dense), **hints
    ):
        self.whole = whole
        self.sources = cluster.attach(source, stores[0])
        self.sets = {source.name: self.sources}
        self.sets |= {each.name: cluster.attach(each, stores[1]) for each in destinations}
        self.destinations = [rank for each in destinations for rank in self.sets[each.name]]
        for rank in self.sources:
            rank.fill(whole)
        problem = CopyProblem((source,), tuple(destinations), hints=Hints(**hints))
        self.copy = cluster.plan(problem, topology)

    def attempt(self, **options):
        return self.copy.attempt(self.sets, **options)

    def check(self):
        for rank in self.sources + self.destinations:
            rank.check(self.whole)

    def run_and_check(self):
        for rank in self.destinations:
            rank.fill()
        attempt = self.attempt()
        attempt.start()
        outcomes = attempt.succeed()
        self.check()
        assert sum(outcome.written for outcome in outcomes) == self.copy.plan.bytes
        return attempt
