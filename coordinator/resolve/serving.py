"""The rule for what a copy leaves in its destination, and the answers that follow from it.

`marks_of_copy` applies `mark_of_copy` to each tensor. A holder may serve in its origin's place if
that leaves no tensor CHANGED. A destination has nothing to move if it could serve itself. What an
attempt commits is the same marks, from the sets that it really read.
"""

from collections.abc import Sequence
from functools import lru_cache, reduce
from operator import or_

from tensorway.coordinator.registry.sets import SetRecord
from tensorway.coordinator.registry.structure import Structure
from tensorway.coordinator.resolve.selection import Names
from tensorway.core.errors import listed
from tensorway.core.tensors.contents import Contents, Mark, Marks, VersionId, mark_of_copy
from tensorway.core.tensors.quantized import codes_name, scales_name


def has_tensors(
    holder: SetRecord, version: VersionId, destination: SetRecord, names: Names
) -> bool:
    """Whether none of the wanted tensors is left over from another version in the holder."""
    return _covers(holder.held[version].only, destination.structure, names)


def is_faithful(
    holder: SetRecord, version: VersionId, destination: SetRecord, names: Names
) -> bool:
    """Whether a copy from the holder gives the destination what one from the origin would."""
    if holder.wrote(version):
        return True
    return not _marks_from(holder, version, destination, names).combined & Mark.CHANGED


def contents_of_copy(
    sources: Sequence[SetRecord], version: VersionId, destination: SetRecord, names: Names
) -> Contents:
    """What the destination holds of the tensors in `names`, once they are copied."""
    marks = [_marks_from(source, version, destination, names) for source in sources]
    return Contents(version, reduce(or_, marks) if marks else Marks())


def rounding_warnings(contents: Contents, destination: SetRecord, names: Names) -> list[str]:
    if not contents.marks.combined & Mark.COARSE:
        return []
    tensors = _coarse_tensors(contents.marks, destination.structure, names)
    return [
        f"the tensors {tensors} of {destination.name} were rounded to a narrower dtype on their "
        f"way from {contents.version.origin}. To keep their precision, exempt them in its "
        "snapshot_dtype, and pull from it rather than from a narrower replica"
    ]


def _marks_from(
    source: SetRecord, version: VersionId, destination: SetRecord, names: Names
) -> Marks:
    is_origin, marks = source.wrote(version), source.held[version].marks
    return marks_of_copy(source.structure, marks, is_origin, destination.structure, names)


@lru_cache(1024)
def marks_of_copy(
    source: Structure, marks: Marks, is_origin: bool, destination: Structure, names: Names
) -> Marks:
    held, wanted = source.layout.tensors, destination.layout.tensors
    copied = wanted.keys() if names is None else wanted.keys() & names
    result = {
        name: mark_of_copy(marks[name], held[name], wanted[name]) for name in copied & held.keys()
    }
    # Scales that the source does not hold are made from the same tensor as their codes.
    made = {scales_name(n): n for n in destination.quantized & result.keys() if not held[n].format}
    result |= {scales: result[name] for scales, name in made.items()}
    given = {name: marks[made.get(name, name)] for name in result} if destination.ties else {}
    for group in destination.ties:
        asked = [name for name in group if name in copied]
        real = [name for name in asked if name in given and not given[name] & Mark.ALIASED]
        for name in set(asked) - set(real) if real else ():
            # Only the origin, or a holder that got it this way, knows that the origin lacks it.
            known = is_origin or name in given
            result[name] = result[real[0]] | (Mark.ALIASED if known else Mark.CHANGED)
    return Marks.of(result)


@lru_cache(1024)
def _covers(only: frozenset[str] | None, destination: Structure, names: Names) -> bool:
    wanted = destination.names if names is None else names
    return only is None or only.issuperset(map(codes_name, wanted - only))


@lru_cache(256)
def _coarse_tensors(marks: Marks, destination: Structure, names: Names) -> str:
    copied = destination.layout.tensors if names is None else names
    return listed(sorted(name for name in copied if marks[name] & Mark.COARSE))
