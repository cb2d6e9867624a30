"""Matches one of each kind of equal replicas, and gives the result to all the others.

`passes.prepare` calls `match`. What it works out for one of each kind depends on no device, name or
number of replicas. It remembers the last few results, so that replicas which pull in a new
combination are not matched again.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from tensorway.core.errors import InputError, listed
from tensorway.core.limits import MAX_RANKS, check_limit
from tensorway.core.plans.problem import CopyProblem
from tensorway.core.tensors.layout import SetLayout
from tensorway.planner.limits import MAX_COPY_BYTES, MAX_PLAN_RANKS
from tensorway.planner.match.holders import CopyRank
from tensorway.planner.match.intersect import Intersection, intersect
from tensorway.planner.match.matching import Matching

_MATCHINGS_KEPT = 4


@dataclass(eq=False)
class _EqualReplicas:
    """Sets on one side of a copy whose ranks hold the same boxes."""

    example: SetLayout
    first_ranks: list[int] = field(default_factory=list)  # the index of each set's rank 0


@dataclass(frozen=True)
class _OneOfEach:
    """A copy between one set of each kind. Two are equal if their `key` is."""

    key: object
    problem: CopyProblem = field(compare=False)


def match(problem: CopyProblem) -> Matching:
    _check_sets(problem)
    ranks: list[CopyRank] = []
    sources = _find_equal_replicas(problem.sources, False, ranks)
    destinations = _find_equal_replicas(problem.destinations, True, ranks)
    examples = replace(
        problem,
        sources=tuple(kind.example for kind in sources.values()),
        destinations=tuple(kind.example for kind in destinations.values()),
    )
    key = (tuple(sources), tuple(destinations), problem.names)
    found = remembered_intersection(_OneOfEach(key, examples))
    written = sum(
        size * len(kind.first_ranks)
        for size, kind in zip(found.written, destinations.values(), strict=True)
    )
    check_limit("MAX_COPY_BYTES", MAX_COPY_BYTES, written, "bytes to copy")
    # For each rank of the examples, that rank in every equal replica.
    equals = [
        [first + rank for first in kind.first_ranks]
        for kind in (*sources.values(), *destinations.values())
        for rank in range(len(kind.example.ranks))
    ]
    rank_groups = [
        tuple(sorted(equal for rank in rank_group for equal in equals[rank]))
        for rank_group in found.rank_groups
    ]
    return Matching(ranks, rank_groups, found.groups, found.pieces, found.class_of, written)


@lru_cache(maxsize=_MATCHINGS_KEPT)
def remembered_intersection(copy: _OneOfEach) -> Intersection:
    return intersect(copy.problem)


def _check_sets(problem: CopyProblem) -> None:
    if not problem.sources:
        raise InputError("a copy needs a source")
    sets = problem.sources + problem.destinations
    for layout in sets:
        check_limit("MAX_RANKS", MAX_RANKS, len(layout.ranks), f"ranks of {layout.name!r}")
    ranks = sum(len(layout.ranks) for layout in sets)
    check_limit("MAX_PLAN_RANKS", MAX_PLAN_RANKS, ranks, "ranks in one copy")
    counts = Counter(layout.name for layout in problem.destinations)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise InputError(f"destination {listed(repeated)} is named more than once")


def _find_equal_replicas(
    sets: Sequence[SetLayout], is_destination: bool, ranks: list[CopyRank]
) -> dict[tuple[bytes, ...], _EqualReplicas]:
    """Group the sets by the digests of their ranks, and append all those ranks to `ranks`."""
    found: dict[tuple[bytes, ...], _EqualReplicas] = {}
    for layout in sets:
        key = tuple(rank.digest for rank in layout.ranks)
        found.setdefault(key, _EqualReplicas(layout)).first_ranks.append(len(ranks))
        ranks += [
            CopyRank(layout.name, number, is_destination, device, rank)
            for number, (rank, device) in enumerate(zip(layout.ranks, layout.devices, strict=True))
        ]
    return found
