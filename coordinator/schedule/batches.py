"""Groups the deliveries that can start into broadcasts, and states each one's planning problem."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from tensorway.coordinator.registry.sets import SetRecord
from tensorway.coordinator.registry.structure import Structure
from tensorway.coordinator.resolve.readiness import Ready
from tensorway.coordinator.resolve.selection import Names
from tensorway.core.cluster.links import Link
from tensorway.core.plans.problem import CopyProblem
from tensorway.protos.convert.values import decode_hints


def batch_key(ready: Ready) -> Hashable:
    """Deliveries with equal keys share one plan, so one broadcast serves them all."""
    delivery, request = ready.delivery, ready.delivery.transfer.request
    structure = ready.destination.structure
    # A destination passes chunks on from its own memory. If its names share memory, it passes on
    # whichever was written last, which is right only for a destination with the same ties.
    if delivery.alone or ready.selected is not None or structure.overlaps:
        return delivery
    return (
        delivery.transfer if request.when_ready else None,
        ready.holders[0].name,
        ready.version,
        ready.names,
        (structure.ties, structure.names) if structure.ties else None,
        # An attempt reads its source in one way.
        structure.formats,
        request.hints.SerializeToString(),
        request.verify,
        delivery.broken_links,
        delivery.base_group,
        # The same unversioned set may be wanted twice, and one plan can fill it only once.
        None if ready.destination.versioned else delivery.transfer,
    )


def speed_class(destination: SetRecord, slow_links: Mapping[Link, float]) -> int | None:
    """Gives None unless a link into the destination is slow, and then a measure of its speed.

    No destination commits before its whole broadcast has finished. So slow destinations share a
    broadcast only with those that are about as slow.
    """
    nodes = {device.node for device in destination.layout.devices} if slow_links else ()
    speeds = [s for link, s in slow_links.items() if link.direction == "in" and link.owner in nodes]
    return round(math.log(min(speeds), 4)) if speeds else None


def problem_of(
    batch: list[Ready], sources: Sequence[Structure], names: Names, slow_links: Mapping[Link, float]
) -> CopyProblem:
    first = batch[0]
    problem = CopyProblem(
        tuple(source.layout for source in sources),
        tuple(ready.destination.layout for ready in batch),
        names,
        decode_hints(first.delivery.transfer.request.hints),
        first.delivery.broken_links,
        slow_links=slow_links,
    )
    if (selected := first.selected) is None:
        return problem
    return replace(
        problem,
        sources=(selected.source,),
        destinations=(selected.destination,),
        paged=bool(selected.source_picks.paged_dims),
        variant=selected.variant,
    )
