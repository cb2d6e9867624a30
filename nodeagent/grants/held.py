"""A grant that this agent holds: its ranks here, its plans, and which requests it covers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from tensorway.backends.host.inline import InlineCopy
from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_SELECTED_INDICES
from tensorway.core.plans.program import Op
from tensorway.core.plans.run import page_grid
from tensorway.core.plans.spans import SpannedPages, cut_into_units
from tensorway.nodeagent.ranks.rank import Rank
from tensorway.nodeagent.runs.stored_plan import StoredPlan
from tensorway.protos.convert.page_requests import parts_of, span_of
from tensorway.protos.convert.plans import decode_node_plan
from tensorway.protos.grants_pb2 import Grant, GrantReport, PeerMessage
from tensorway.protos.requests_pb2 import Copy, Selection


class GrantedPlan:
    def __init__(self, number: int, message: Grant.Plan, dims: Sequence[str]) -> None:
        self.number, self.part, self.dims = number, message.part, tuple(dims)
        self.bytes, self.on_host, self.run = message.page_bytes, message.on_host, message.run
        self.stored = StoredPlan(message.payload)
        self.slot_sizes = {device: list(each.sizes) for device, each in message.slot_sizes.items()}
        self.inline: InlineCopy | None = None

    @cached_property
    def traffic(self) -> Counter[str]:
        """For each network, the bytes of one page that pass between this node and the other."""
        counts: Counter[str] = Counter()
        for program in decode_node_plan(self.stored.payload).programs:
            for step in (step for step in program.step_rows if step.op != Op.COPY):
                channel, stage = program.channels[step.channel], program.stage_rows[step.stage]
                if channel.peer.node != program.device.node:
                    counts[channel.network] += stage.stop - stage.start
        return counts


class HeldGrant:
    def __init__(self, message: Grant, sources: list[Rank], destinations: list[Rank]) -> None:
        """`sources` and `destinations` are by rank, and empty if they are on the other node."""
        self.id, self.form = message.id, message.form
        self.listed_layers, self.layers = message.layers, message.layers or 1
        self.source, self.destination = message.source.set, message.destination.set
        self.source_node, self.destination_node = message.source.node, message.destination.node
        self.is_local = self.source_node == self.destination_node
        self.sources, self.destinations = sources, destinations
        self.read_ranks, self.warnings = list(message.read_ranks), list(message.warnings)
        self.parts = list(message.parts)
        self.plans: list[GrantedPlan] = []
        # A grant that has ended starts no more runs. Copies that need one go to the coordinator.
        self.has_ended = False
        self.pending = 0  # the halves of its copies on this node
        self.running = 0  # its runs on this node, with those that wait for slots
        # How to wake each copy that holds its ready layers back until there is no run.
        self.held_back: dict[Callable[[], None], None] = {}
        self.usage = GrantReport.Usage(grant=self.id)
        self._ranges: dict[int, dict[int, list[GrantedPlan]]] = defaultdict(dict)
        for number, each in enumerate(message.plans):
            self.plans.append(GrantedPlan(number, each, self.parts[each.part].dims))
            self._ranges[each.first_layer].setdefault(each.stop_layer, []).append(self.plans[-1])

    def has(self, rank: Rank) -> bool:
        return rank in self.sources or rank in self.destinations

    def run_ended(self) -> None:
        self.running -= 1
        while self.held_back and not self.running:
            del self.held_back[wake := next(iter(self.held_back))]
            wake()

    def widest(self, first: int, ready: int) -> tuple[int, list[GrantedPlan]]:
        """The plans for as many layers from `first` as can go together, and where those stop."""
        stop = max((stop for stop in self._ranges[first] if stop <= ready), default=first + 1)
        return stop, self._ranges[first].get(stop, [])

    def last_layer(self, pages: Sequence[int]) -> int:
        """The last layer that has bytes, in a copy with this many pages in each part."""
        for layer in reversed(range(self.layers)):
            if any(pages[plan.part] for plan in self._ranges[layer].get(layer + 1, ())):
                return layer
        return 0

    def open(self, request: Copy) -> PeerMessage.Open | None:
        """Gives a request of this grant's form with its pages, or None if they are not valid."""
        opened = PeerMessage.Open(grant=self.id, tag=request.tag, when_ready=request.when_ready)
        for part, (source, destination) in zip(self.parts, parts_of(request), strict=True):
            if (pages := _pages(part, source, destination)) is None:
                return None
            opened.source_pages.append(pages[0])
            opened.destination_pages.append(pages[1])
        return opened if any(opened.source_pages) else None


def _pages(part: Grant.Part, source: Selection, destination: Selection) -> list[bytes] | None:
    reads, writes = ({d.dim: d.indices for d in side.dims} for side in (source, destination))
    dims, count = part.dims[: len(reads)], 1
    for dim, held, room in zip(dims, part.source_sizes, part.destination_sizes, strict=False):
        # As unsigned numbers, negative ones are out of range too.
        read, written = memoryview(reads[dim]).cast("Q"), memoryview(writes[dim]).cast("Q")
        count *= len(read)
        if count > MAX_SELECTED_INDICES or not (part.unit or len(read) == len(written)):
            return None
        if max(read, default=0) >= held or max(written, default=0) >= room:
            return None
        if len(set(written)) < len(written):
            return None
    if part.unit:
        return _units(part, source, destination)
    if len(dims) == 1:
        return [reads[dims[0]], writes[dims[0]]]
    return [
        page_grid([np.frombuffer(side[dim], np.int64) for dim in dims]).tobytes()
        for side in (reads, writes)
    ]


def _units(part: Grant.Part, source: Selection, destination: Selection) -> list[bytes] | None:
    sides = (
        SpannedPages(s.set, np.frombuffer(s.dims[0].indices, np.int64), sizes[-1], *span_of(s))
        for s, sizes in ((source, part.source_sizes), (destination, part.destination_sizes))
    )
    try:
        units = cut_into_units(part.dims[-1], *sides)
    except InputError:
        return None
    if len(units.reads) and units.size != part.unit:
        return None
    return [units.reads.tobytes(), units.writes.tobytes()]
