"""Works out what to copy and what to compare, when a destination's names share memory.

Tied names are one memory, so copying one of them fills them all. That is right only if the source's
tensors are equal, which is certain if the source ties them too. Otherwise they are compared once
the bytes have arrived. Names that overlap in any other way are all copied, and all compared.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tensorway.coordinator.registry.structure import Structure
from tensorway.coordinator.resolve.selection import Names
from tensorway.core.errors import InputError, listed


class SharedNames(NamedTuple):
    copied: Names  # the wanted names, without those that a tie fills
    # The groups of names whose bytes must be compared with the source's.
    compared: frozenset[tuple[str, ...]] = frozenset()


def resolve_shared(
    sources: tuple[Structure, ...], destination: Structure, names: Names
) -> SharedNames:
    if not (destination.ties or destination.overlaps):
        return SharedNames(names)
    return _resolve(sources, destination, names)


def for_pages(shared: SharedNames, source: Structure, destination: Structure) -> SharedNames:
    """Pages are compared inside the source, which works only for ties that it holds alike."""
    tied = {
        group for group in shared.compared if any(set(group) <= set(t) for t in destination.ties)
    }
    for group in tied:
        if not _held_alike(source, group):
            raise InputError(
                f"the destination ties the tensors {listed(group)}, but the source holds them in "
                "different ways: select one of them"
            )
    return SharedNames(shared.copied, frozenset(tied))


def _held_alike(source: Structure, names: Sequence[str]) -> bool:
    """Whether each rank has the same boxes of all of these tensors, in the same dtype."""
    return all(
        len({rank.holding(name) if name in rank.catalog.index else None for name in names}) == 1
        for rank in source.layout.ranks
    )


@lru_cache(1024)
def _resolve(sources: tuple[Structure, ...], destination: Structure, names: Names) -> SharedNames:
    wanted = destination.names if names is None else names
    skipped: set[str] = set()
    compared: set[tuple[str, ...]] = set()
    for group in destination.ties:
        asked = [name for name in group if name in wanted]
        offered = [name for name in asked if any(name in s.layout.tensors for s in sources)]
        if not offered:
            continue  # The planner reports them all as missing.
        skipped |= set(asked) - set(offered)
        if len(offered) > 1 and not all(_ties_or_lacks(source, offered) for source in sources):
            compared.add(tuple(offered))
        # Only the planner checks shapes, dtypes and coverage, so a name that is held differently
        # from the first is copied too.
        if all(_held_alike(source, offered) for source in sources):
            skipped.update(offered[1:])
    for group in destination.overlaps:
        if present := tuple(
            name
            for name in group
            if name in wanted and any(name in s.layout.tensors for s in sources)
        ):
            compared.add(present)
    return SharedNames(wanted - skipped if skipped else names, frozenset(compared))


def _ties_or_lacks(source: Structure, names: list[str]) -> bool:
    return source.layout.tensors.keys().isdisjoint(names) or any(
        set(group).issuperset(names) for group in source.ties
    )
