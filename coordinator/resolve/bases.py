"""Works out whether a destination holds a base, which is a version that a delta can start from.

The answer comes from the same record as every other about what a set holds: a base is an earlier
version that the destination could serve to itself (`serving`). Any doubt gives none, and so a whole
copy. The agents check again under their locks, and the workers check the result.
"""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from tensorway.coordinator.registry.sets import SetRecord
from tensorway.coordinator.registry.structure import Structure
from tensorway.coordinator.resolve.selection import Names
from tensorway.coordinator.resolve.serving import has_tensors, is_faithful
from tensorway.coordinator.resolve.ties import resolve_shared
from tensorway.core.errors import listed
from tensorway.core.tensors.contents import VersionId
from tensorway.core.tensors.dtypes import is_lossless

# The user is told of casts that make at least this share of a copy travel whole.
_NOTABLE_CAST = 0.01


class Changes(NamedTuple):
    """An estimate of what a delta has to carry."""

    changed: float  # the share of the 16-bit words that have changed
    whole: float  # the share of the bytes for which there is no delta


def held_base(
    origin: SetRecord, version: VersionId, destination: SetRecord, names: Names
) -> int | None:
    """The number of the origin's earlier version that the destination holds exactly, if any."""
    if not (origin.keeps_history and origin.wrote(version)):
        return None
    for held in destination.held:
        if (
            origin.wrote(held)
            and held.number < version.number
            and has_tensors(destination, held, destination, names)
            and is_faithful(destination, held, destination, names)
            and _can_be_patched(origin.structure, destination.structure, names)
        ):
            return held.number
    return None


def recorded_changes(origin: SetRecord, base: int, version: int) -> Changes:
    """What the origin's ranks have recorded. One that has lost the base sends its part whole."""
    total = changed = whole = 0
    for rank in origin.ranks.values():
        history, size = rank.state.history, rank.layout.nbytes
        total += size
        if records := history.between(base, version):
            changed += size * sum(stop - start for start, stop in records) // history.words
        else:
            whole += size
    return Changes(changed / max(total, 1), whole / max(total, 1))


def cast_share(origin: SetRecord, destination: SetRecord, names: Names) -> float:
    """The share of the bytes that are rounded on the way. The history cannot say how they were."""
    return _casts(origin.structure, destination.structure, names)[0]


def cast_warnings(
    origin: SetRecord, version: VersionId, destination: SetRecord, names: Names
) -> list[str]:
    if held_base(origin, version, destination, names) is None:
        return []
    share, tensors = _casts(origin.structure, destination.structure, names)
    if share < _NOTABLE_CAST:
        return []
    return [
        f"the tensors {tensors} of {destination.name} were copied whole, and not as a delta, "
        f"because they are cast on their way from the snapshots of {origin.name}. To send only "
        f"their changes, set its snapshot_dtype to the dtype that {destination.name} has"
    ]


@lru_cache(1024)
def _can_be_patched(source: Structure, destination: Structure, names: Names) -> bool:
    """No byte may be written under two names, and the bytes that arrived must still be there."""
    copied = resolve_shared((source,), destination, names).copied
    written = destination.names if copied is None else copied
    is_tied_twice = any(len(written.intersection(group)) > 1 for group in destination.ties)
    return not (is_tied_twice or destination.overlaps or destination.quantized)


@lru_cache(1024)
def _casts(source: Structure, destination: Structure, names: Names) -> tuple[float, str]:
    held, wanted = source.layout.tensors, destination.layout.tensors
    copied = held.keys() & wanted.keys() & (wanted.keys() if names is None else names)
    sizes = {name: prod(wanted[name].shape) * wanted[name].dtype.itemsize for name in copied}
    cast = sorted(name for name in copied if not is_lossless(held[name].dtype, wanted[name].dtype))
    return sum(sizes[name] for name in cast) / max(sum(sizes.values()), 1), listed(cast)
