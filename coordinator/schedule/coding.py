"""Decides whether a broadcast is sent as deltas, compressed, or plainly.

The scheduler first plans every copy as a whole one. That plan says how long the links would take,
and a delta is used only if it would clearly be quicker. A coded copy has a plan of its own.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from tensorway.coordinator.attempt.spec import AttemptSpec
from tensorway.coordinator.registry.nodes import Nodes
from tensorway.coordinator.registry.sets import SetRecord
from tensorway.coordinator.resolve.bases import Changes, cast_share, held_base, recorded_changes
from tensorway.core.errors import InputError
from tensorway.core.plans.run import Coding
from tensorway.core.release import CODED_FRAMES, DELTAS, common_features
from tensorway.planner import CachedPlan

# What one core takes to encode or apply a delta, as `benchmarks.deltas` measures it.
_SECONDS_PER_BYTE = 0.3e-9
_SECONDS_PER_CHANGE = 25e-9
_BYTES_PER_CHANGE = 1.0
# A delta must take less than this share of the whole copy's time.
_PAYING_SHARE = 0.8


class Base(NamedTuple):
    number: int
    changes: Changes


def find_bases(whole: AttemptSpec, nodes: Nodes) -> list[Base | None]:
    """Gives each destination's base, or None where a delta is impossible or would not pay."""
    origin, version = whole.sources[0], whole.version
    if version is None or not origin.keeps_history:
        return [None] * len(whole.destinations)
    recorded = cache(partial(recorded_changes, origin, version=version.number))

    def base_of(destination: SetRecord) -> Base | None:
        number = held_base(origin, version, destination, whole.names)
        if number is None or not _have({d.node for d in destination.layout.devices}, DELTAS, nodes):
            return None
        changed, lost = recorded(number)
        changes = Changes(changed, lost + cast_share(origin, destination, whole.names))
        return Base(number, changes) if _pays(changes, whole.plan, whole.plan) else None

    pairs = zip(whole.deliveries, whole.destinations, strict=True)
    return [None if delivery.faults else base_of(each) for delivery, each in pairs]


def with_codecs(
    whole: AttemptSpec,
    bases: list[Base | None],
    nodes: Nodes,
    plan_coded: Callable[[list[SetRecord]], AttemptSpec | None],
) -> AttemptSpec | None:
    """Gives the attempt to make, or None if `plan_coded` has to wait for a plan."""
    known = [base for base in bases if base is not None]
    try:
        if len(known) == len(bases) and len({base.number for base in known}) == 1:
            # Only the origin has a history, so no replica helps.
            if (delta := plan_coded(whole.sources[:1])) is None:
                return None
            changes = max(base.changes for base in known)
            if _have(delta.nodes, DELTAS, nodes) and _pays(changes, delta.plan, whole.plan):
                return replace(delta, coding=Coding(known[0].number))
        if whole.plan.compresses and _have(whole.nodes, CODED_FRAMES, nodes):
            if (compressed := plan_coded(whole.sources)) is None:
                return None
            if _have(compressed.nodes, CODED_FRAMES, nodes):
                return replace(compressed, coding=Coding())
    except InputError:
        pass  # Without NCCL and seams, the copy passes a limit or does not fit the registers.
    return whole


def _have(names: Iterable[str], feature: str, nodes: Nodes) -> bool:
    return feature in common_features({name: nodes.ready[name].release for name in names})


def _pays(changes: Changes, delta: CachedPlan, whole: CachedPlan) -> bool:
    """Encoding, the links and decoding overlap, so the slowest of them sets a delta's time."""
    share = changes.whole + changes.changed * _BYTES_PER_CHANGE / 2
    per_byte = _SECONDS_PER_BYTE + changes.changed * _SECONDS_PER_CHANGE / 2
    seconds = max(share * delta.link_seconds, per_byte * delta.busiest_device_bytes)
    return seconds < _PAYING_SHARE * whole.link_seconds
