"""Works out the plans of one grant, one at a time, and the messages that give it to its agents.

A form with a list of layers gets a plan for each layer, each aligned pair, each aligned four and so
on, and for all the layers from each one on. That is three times as many plans as layers. Any range
of ready layers can then go in a few runs, and the last range in one.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from tensorway.coordinator.planning.planning import Planning
from tensorway.coordinator.registry.link_speeds import LinkSpeeds
from tensorway.coordinator.registry.nodes import NodeRecord
from tensorway.coordinator.registry.sets import SetRecord
from tensorway.coordinator.resolve.parts import layers_of
from tensorway.coordinator.resolve.selection import Names, Selected, select, selected_names
from tensorway.coordinator.resolve.ties import resolve_shared
from tensorway.core.plans.problem import CopyProblem
from tensorway.planner import CachedPlan
from tensorway.protos.convert.page_requests import parts_of
from tensorway.protos.convert.values import decode_hints
from tensorway.protos.grants_pb2 import Grant
from tensorway.protos.requests_pb2 import Copy, Selection


class NotGrantableError(Exception):
    """Copies of this form must go on through the coordinator."""


class _Wanted(NamedTuple):
    part: int
    first_layer: int
    stop_layer: int
    problem: CopyProblem


class Draft:
    def __init__(
        self, form: bytes, request: Copy, source: SetRecord, destination: SetRecord
    ) -> None:
        """`request` is a copy of this form that has just succeeded."""
        self.form, self.source, self.destination = form, source, destination
        self.nodes = node_of(source) or "", node_of(destination) or ""
        self.plans: list[tuple[_Wanted, CachedPlan]] = []
        self._request, self._epochs = request, (source.epoch, destination.epoch)
        if destination.structure.quantized:
            raise NotGrantableError  # Its scales may have to be measured first.
        self._parts = [self._select(*sides) for sides in parts_of(request)]
        self._wanted = self._problems()
        self._next: _Wanted | None = None
        # Equal for two drafts that would give the same grant.
        self.key = form, self._epochs, tuple(selected.unit for _, selected in self._parts)

    @property
    def is_current(self) -> bool:
        sets = self.source, self.destination
        return all(each.available for each in sets) and self._epochs == tuple(s.epoch for s in sets)

    def plan_next(self, planning: Planning, speeds: LinkSpeeds) -> bool | None:
        """Gets one more plan. Returns True if it has all, and None if it must wait for one."""
        if (wanted := self._next or next(self._wanted, None)) is None:
            self._check_bytes()
            return True
        self._next = wanted
        has_gpus = any(device.is_gpu for device in self.source.layout.devices)
        slow = speeds.for_planning(planning.planner.topology, has_gpus)
        problem = replace(wanted.problem, slow_links=slow if len(set(self.nodes)) > 1 else {})
        if (plan := planning.plan(problem)) is None:
            return None
        # The agents speak directly and in the clear, and the source's node dials.
        if plan.nodes.keys() != set(self.nodes) or any(s.options for s in plan.nodes.values()):
            raise NotGrantableError
        self.plans.append((wanted, plan))
        self._next = None
        return False

    def slot_needs(self, node: str) -> Iterator[tuple[str, list[int]]]:
        """The sizes of the slots of each plan on each device, the largest first."""
        needs = {
            (device, tuple(sizes))
            for _, plan in self.plans
            for device, sizes in plan.nodes[node].slot_sizes.items()
        }
        for device, sizes in sorted(needs, key=lambda need: -sum(need[1])):
            yield device, list(sizes)

    def message(self, grant_id: int, node: str, nodes: Mapping[str, NodeRecord]) -> Grant:
        shares = [share for _, plan in self.plans for share in plan.nodes.values()]
        grant = Grant(
            id=grant_id,
            form=self.form,
            source=_cache(self.source),
            destination=_cache(self.destination),
            layers=len(self._request.layers),
            read_ranks=sorted({rank for share in shares for _, rank in share.sources}),
            warnings=dict.fromkeys(text for _, p in self._whole_plans() for text in p.warnings),
        )
        for (_, selected), (_, plan) in zip(self._parts, self._whole_plans(), strict=True):
            dims = selected.source_picks.paged_dims
            held, room = zip(*(selected.sizes[dim] for dim in dims), strict=True)
            part = grant.parts.add(dims=dims, source_sizes=held, destination_sizes=room)
            part.unit, part.page_bytes = selected.unit, plan.bytes
        for wanted, plan in self.plans:
            self._add_plan(grant, wanted, plan, node, nodes)
        endpoints = (endpoint for plan in grant.plans for endpoint in plan.run.endpoints)
        if peer := next((each for each in endpoints if each.device.node != node), None):
            grant.peer.CopyFrom(peer)
        return grant

    def _add_plan(
        self,
        grant: Grant,
        wanted: _Wanted,
        plan: CachedPlan,
        node: str,
        nodes: Mapping[str, NodeRecord],
    ) -> None:
        share = plan.nodes[node]
        added = grant.plans.add(
            part=wanted.part,
            first_layer=wanted.first_layer,
            stop_layer=wanted.stop_layer,
            payload=share.payload,
            slot_sizes={name: Grant.Sizes(sizes=sizes) for name, sizes in share.slot_sizes.items()},
            page_bytes=plan.bytes,
            on_host=_is_on_host(plan),
        )
        added.run.plan_id = plan.id
        for picks in (added.run.source, added.run.destination):
            picks.paged_dims.extend(grant.parts[wanted.part].dims)
        for peer, network in share.peers:
            added.run.endpoints.append(nodes[peer.node].describe_endpoint(peer.name, network))

    def _select(self, source: Selection, destination: Selection) -> tuple[Names, Selected]:
        layouts = self.source.layout, self.destination.layout
        names = selected_names(source, destination, layouts[1])
        selected = select(layouts[0], source, layouts[1], destination, names) or select(
            layouts[0], _first_page(source), layouts[1], _first_page(destination), names
        )
        # With a dimension that ranks split, the list decides who sends to whom.
        if selected is None or selected.source_picks.fixed or names == frozenset():
            raise NotGrantableError
        return names, selected

    def _problems(self) -> Iterator[_Wanted]:
        layers = layers_of(self._request, self.destination.layout)
        hints = decode_hints(self._request.hints)
        for first, stop in _layer_ranges(len(layers) or 1):
            for part, (names, selected) in enumerate(self._parts):
                if stop - first < len(layers):
                    inside = frozenset[str]().union(*layers[first:stop])
                    if not (names := inside if names is None else inside & names):
                        continue
                shared = resolve_shared((self.source.structure,), self.destination.structure, names)
                if any(self._is_tie(group) for group in shared.compared):
                    raise NotGrantableError  # Only the coordinator compares checksums.
                problem = CopyProblem((selected.source,), (selected.destination,), shared.copied)
                problem = replace(problem, hints=hints, paged=True, variant=selected.variant)
                yield _Wanted(part, first, stop, problem)

    def _is_tie(self, group: tuple[str, ...]) -> bool:
        return any(set(group) <= set(tie) for tie in self.destination.structure.ties)

    def _whole_plans(self) -> list[tuple[_Wanted, CachedPlan]]:
        return self.plans[: len(self._parts)]

    def _check_bytes(self) -> None:
        """A receiver counts bytes to know the end, so layers must add up. Tied ones may not."""
        singly: Counter[int] = Counter()
        for wanted, plan in self.plans:
            singly[wanted.part] += plan.bytes * (wanted.stop_layer - wanted.first_layer == 1)
        if any(singly[wanted.part] != plan.bytes for wanted, plan in self._whole_plans()):
            raise NotGrantableError


def node_of(record: SetRecord) -> str | None:
    """The node that has all the ranks of a whole set, if there is one."""
    nodes = {device.node for device in record.layout.devices}
    return nodes.pop() if len(nodes) == 1 else None


def _layer_ranges(count: int) -> list[tuple[int, int]]:
    """The range of all layers comes first."""
    widths = [1 << power for power in range(count.bit_length())]
    ranges = ((at, min(at + width, count)) for width in widths for at in range(0, count, width))
    return list(dict.fromkeys([*((first, count) for first in range(count)), *ranges]))


def _first_page(selection: Selection) -> Selection:
    """Stands for a selection that happens to be empty."""
    sample = Selection()
    sample.CopyFrom(selection)
    for dim in sample.dims:
        dim.indices = bytes(8)
    if sample.HasField("span"):
        sample.span.start = 0
        sample.span.ClearField("stop")
    return sample


def _cache(record: SetRecord) -> Grant.Cache:
    attachments = [record.ranks[rank].attachment for rank in range(record.world_size)]
    return Grant.Cache(set=record.name, node=node_of(record), attachments=attachments)


def _is_on_host(plan: CachedPlan) -> bool:
    """Whether only host devices take part, with no channel inside a node."""
    return all(
        all(device.startswith("cpu") for device in share.slot_sizes)
        and all(peer.node != node for peer, _ in share.peers)
        for node, share in plan.nodes.items()
    )
