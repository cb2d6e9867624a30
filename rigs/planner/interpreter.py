"""Runs a plan's programs on NumPy arrays, and compares the result with slices of the whole tensor.

Tests call `check_copy`. The interpreter is as strict as any backend may be: a send waits for its
receive, and a slot is reused only when its chunk has left it.
"""

import zlib
from collections import Counter, deque

import numpy as np

from tensorway.core.plans.program import Op, Role, chunk_order
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType


def whole_tensor(name, holding):
    """Return a tensor's values, which are small integers so that every cast preserves them.

    Named dimensions are generated in sorted order, so permuted layouts get the same values.
    """
    order = np.argsort(holding.dims) if holding.dims else np.arange(len(holding.shape))
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    values = rng.integers(1, 127, [holding.shape[dim] for dim in order])
    return np.array(values.transpose(np.argsort(order)).astype(holding.dtype.numpy))


def expected_shards(rank):
    return {
        name: [whole_tensor(name, holding)[(*box.slices, ...)] for box in holding.boxes]
        for name, holding in rank.items()
    }


def check_copy(problem, node_plans):
    """Run the plan, compare every destination with slices of the whole, and return its traffic."""
    ranks = {
        (layout.name, number, is_destination): (rank, expected_shards(rank))
        for is_destination, sets in ((False, problem.sources), (True, problem.destinations))
        for layout in sets
        for number, rank in enumerate(layout.ranks)
    }
    destinations = [ranks[key] for key in ranks if key[2]]
    for _, shards in destinations:
        for array in (array for arrays in shards.values() for array in arrays):
            array[...] = 0
    traffic = Interpreter(node_plans, ranks).run()
    for rank, shards in destinations:
        for name, arrays in expected_shards(rank).items():
            copied = problem.names is None or name in problem.names
            for got, wanted in zip(shards[name], arrays, strict=True):
                assert np.array_equal(got, wanted if copied else np.zeros_like(wanted)), name
    return traffic


class Memory:
    """Reads and writes a stage's stream of bytes in a rank's shards."""

    def __init__(self, pieces, stage, binding, ranks):
        self.views = []
        rank, _ = ranks[binding.set_name, binding.rank, binding.is_destination]
        for row in range(stage.first_piece, stage.first_piece + stage.piece_count):
            tensor_class = pieces.tensor_class[row]
            tensors = np.flatnonzero(binding.class_of == tensor_class)
            assert len(tensors) == pieces.class_size[tensor_class]
            for name in (rank.catalog.names[number] for number in tensors):
                views = _views(pieces, row, name, binding, ranks, stage.duplicate)
                self.views += [(view, DType(pieces.wire[row]).numpy) for view in views]

    def _parts(self, start, stop):
        at = 0
        for view, wire in self.views:
            low, high = max(start - at, 0), min(stop - at, view.size * wire.itemsize)
            at += view.size * wire.itemsize
            if low < high:
                assert low % wire.itemsize == high % wire.itemsize == 0
                yield view, wire, np.arange(low // wire.itemsize, high // wire.itemsize)
        assert stop <= at

    def read(self, start, stop):
        parts = self._parts(start, stop)
        return b"".join(view.flat[span].astype(wire).tobytes() for view, wire, span in parts)

    def write(self, start, data):
        for view, wire, span in self._parts(start, start + len(data)):
            view.flat[span] = np.frombuffer(data, wire, len(span)).astype(view.dtype)
            data = data[len(span) * wire.itemsize :]


def _views(pieces, row, name, binding, ranks, duplicate):
    """Return views of one tensor's piece, in the order of the stream.

    At a seam, they alternate between a line of the sink's rank and a line of the next rank.
    """

    def view(ranks_on, offset, extent):
        rank, shards = ranks[binding.set_name, binding.rank + ranks_on, binding.is_destination]
        names = pieces.class_dims[pieces.tensor_class[row]]
        return _view(names, offset, extent, rank.holding(name), shards[name], duplicate)

    offset, extent, (dim, length) = pieces.offset[row], pieces.extent[row], pieces.seam[row]
    if not (dim and binding.is_destination):
        return [view(0, offset, extent)]
    along = np.arange(len(extent)) == dim
    lower = view(0, offset, np.where(along, length, extent))
    upper = view(1, offset + along * length, extent - along * length)
    return [part[line] for line in np.ndindex(*extent[:dim]) for part in (lower, upper)]


def _view(names, offset, extent, holding, arrays, duplicate):
    ndim = len(holding.shape)
    theirs = [names.index(dim) for dim in holding.dims] if names and holding.dims else range(ndim)
    offset, extent = (tuple(column[d] for d in theirs) for column in (offset, extent))
    holders = [n for n, box in enumerate(holding.boxes) if box.contains(Box(offset, extent))]
    shard = holders[duplicate]
    inside = Box(tuple(np.subtract(offset, holding.boxes[shard].offset).tolist()), extent)
    return arrays[shard][(*inside.slices, ...)].transpose(np.argsort(list(theirs)))


class RunningLane:
    def __init__(self, node_plan, program, number):
        self.node_plan, self.program = node_plan, program
        self.slot_size = program.lanes[number].slot_size
        self.chunks = deque(chunk_order(program, np.flatnonzero(program.steps["lane"] == number)))
        self.ring = deque([None] * program.lanes[number].slot_count)

    @property
    def step(self):
        return self.program.step_rows[self.chunks[0].step]

    def key(self):
        """Identify the lane's next chunk by its device, stage and number."""
        return self.program.device, self.step.stage, self.chunks[0].number

    def origin_key(self):
        """Identify the same chunk at the stage that a COPY reads."""
        origin = self.node_plan.programs[self.step.from_program]
        return origin.device, self.step.from_stage, self.chunks[0].number

    @property
    def role(self):
        return self.program.stage_rows[self.step.stage].role

    def channel(self):
        """Return the sender and its end of the channel, which are the same seen from both ends."""
        channel = self.program.channels[self.step.channel]
        assert channel.outgoing == (self.step.op == Op.SEND)
        if channel.outgoing:
            return self.program.device, channel
        return channel.peer, channel._replace(peer=self.program.device, outgoing=True)


class Interpreter:
    def __init__(self, node_plans, ranks):
        self.lanes, self.memories, self.sends = [], {}, Counter()
        self.arrived, self.held, self.unsent, self.traffic = set(), {}, Counter(), Counter()
        for node_plan in node_plans.values():
            for program in node_plan.programs:
                self.lanes += [
                    RunningLane(node_plan, program, n) for n in range(len(program.lanes))
                ]
                sends = program.steps["stage"][program.steps["op"] == Op.SEND]
                self.sends.update((program.device, stage) for stage in sends.tolist())
                for number, stage in enumerate(program.stage_rows):
                    if stage.role != Role.RELAY:
                        binding = program.bindings[stage.binding]
                        memory = Memory(node_plan.pieces, stage, binding, ranks)
                        self.memories[program.device, number] = memory

    def run(self):
        while live := [lane for lane in self.lanes if lane.chunks]:
            ready = {op: [n for n in live if n.step.op == op and self._is_ready(n)] for op in Op}
            receivers = {lane.channel(): lane for lane in ready[Op.RECEIVE]}
            pairs = [(s, receivers[c]) for s in ready[Op.SEND] if (c := s.channel()) in receivers]
            assert pairs or ready[Op.COPY], "deadlock"
            for lane in ready[Op.COPY]:
                origin, chunk = self.memories[lane.origin_key()[:2]], lane.chunks[0]
                self._deliver(lane, origin.read(chunk.start, chunk.stop))
            for sender, receiver in pairs:
                self._transfer(sender, receiver)
        return dict(self.traffic)

    def _is_ready(self, lane):
        if lane.step.op == Op.COPY:
            origin = lane.node_plan.programs[lane.step.from_program]
            role = origin.stage_rows[lane.step.from_stage].role
            # Each GPU has its own worker, which cannot tell how far another's sinks have come.
            same_worker = origin is lane.program or not origin.device.is_gpu
            assert role == Role.SOURCE or same_worker
            return role == Role.SOURCE or lane.origin_key() in self.arrived
        if lane.step.op == Op.SEND:
            if lane.role != Role.SOURCE and lane.key() not in self.arrived:
                return False
            if lane.role == Role.RELAY:
                return True
        return not self.unsent[lane.ring[0]]

    def _take_slot(self, lane, size, holder=None):
        assert size <= lane.slot_size
        lane.ring.popleft()
        lane.ring.append(holder)

    def _transfer(self, sender, receiver):
        chunk, theirs = sender.chunks[0], receiver.chunks[0]
        assert chunk._replace(step=0) == theirs._replace(step=0)
        if sender.role == Role.RELAY:
            data = self.held[sender.key()]
            self.unsent[sender.key()] -= 1
        else:
            data = self.memories[sender.key()[:2]].read(chunk.start, chunk.stop)
            self._take_slot(sender, len(data))
        origin, channel = sender.channel()
        if channel.network:
            self.traffic[origin.node, channel.peer.node, channel.network] += len(data)
        sender.chunks.popleft()
        self._take_slot(receiver, len(data), receiver.key())
        self._deliver(receiver, data)

    def _deliver(self, lane, data):
        key = lane.key()
        if lane.role == Role.RELAY:
            self.held[key], self.unsent[key] = data, self.sends[key[:2]]
        else:
            self.memories[key[:2]].write(lane.chunks[0].start, data)
        self.arrived.add(key)
        lane.chunks.popleft()
