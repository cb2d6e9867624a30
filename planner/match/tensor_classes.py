"""Sorts the tensors of a copy into classes, so that many tensors can be planned as one.

Two tensors are in one **class** if every rank holds the same boxes of both, with the same shape and
dtype. `intersect` calls `classify`, which refuses a copy whose source lacks a tensor.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensorway.core.errors import InputError, listed, nearest_names
from tensorway.core.limits import MAX_TENSORS, check_limit
from tensorway.core.plans.problem import CopyProblem
from tensorway.core.tensors.layout import Catalog, SetLayout
from tensorway.planner.arrays import Ints, distinct


@dataclass(frozen=True, eq=False)
class TensorClasses:
    size: Ints
    example: list[str]  # the name of each class's first tensor, for error messages
    # Both are keyed by a catalog's digest. `class_of` has each tensor's class, or -1 if it is not
    # copied. `held` has a pair of (class, index of its holding) for each class in the catalog.
    class_of: dict[bytes, NDArray[np.int32]]
    held: dict[bytes, list[tuple[int, int]]]


def classify(problem: CopyProblem) -> TensorClasses:
    names = _copied_names(problem)
    number_of = {name: number for number, name in enumerate(names)}
    catalogs = _catalogs(problem.sources + problem.destinations)
    numbers = {
        catalog.digest: np.array([number_of.get(name, -1) for name in catalog.names], np.int64)
        for catalog in catalogs
    }
    # All tensors start in one class, and each catalog splits the classes by how it holds them.
    label = np.zeros(len(names), np.int64)
    unused = 1
    for catalog in catalogs:
        copied = numbers[catalog.digest] >= 0
        tensors = numbers[catalog.digest][copied]
        splits, split = distinct(label[tensors], catalog.holding_of[copied])
        label[tensors] = unused + split
        unused += len(splits)
    _, first, label, size = np.unique(
        label, return_index=True, return_inverse=True, return_counts=True
    )
    label_or_none = np.append(label, -1).astype(np.int32)
    class_of = {digest: label_or_none[tensors] for digest, tensors in numbers.items()}
    held = {c.digest: _held(class_of[c.digest], c) for c in catalogs}
    return TensorClasses(size, [names[number] for number in first.tolist()], class_of, held)


def _held(class_of: NDArray[np.int32], catalog: Catalog) -> list[tuple[int, int]]:
    classes, first = np.unique(class_of, return_index=True)
    pairs = zip(classes.tolist(), catalog.holding_of[first].tolist(), strict=True)
    return [pair for pair in pairs if pair[0] >= 0]


def _catalogs(sets: Sequence[SetLayout]) -> list[Catalog]:
    return list({r.catalog.digest: r.catalog for each in sets for r in each.ranks}.values())


def _names(catalogs: Iterable[Catalog]) -> set[str]:
    return set().union(*(catalog.names for catalog in catalogs))


def _copied_names(problem: CopyProblem) -> list[str]:
    wanted = _names(_catalogs(problem.destinations)) if problem.names is None else problem.names
    check_limit("MAX_TENSORS", MAX_TENSORS, len(wanted), "tensors")
    if problem.names is not None:
        _check_destinations_hold(problem.names, problem.destinations)
    offered = _names(_catalogs(problem.sources))
    if missing := wanted - offered:
        destination = next(d for d in problem.destinations if missing & _names(_catalogs([d])))
        lacking = missing & _names(_catalogs([destination]))
        # A name that the destination has too is unlikely to be the one that was meant.
        others = offered - _names(_catalogs([destination])) or offered
        hint = f". Its nearest names are {nearest_names(lacking, others)}" if others else ""
        raise InputError(
            f"source {problem.sources[0].name!r} lacks tensors that destination "
            f"{destination.name!r} holds: {listed(sorted(lacking))}{hint}"
        )
    return sorted(wanted)


def _check_destinations_hold(names: frozenset[str], destinations: Sequence[SetLayout]) -> None:
    checked = set()
    for destination in destinations:
        catalogs = _catalogs([destination])
        digests = frozenset(catalog.digest for catalog in catalogs)
        if digests not in checked and (missing := names - _names(catalogs)):
            raise InputError(
                f"destination {destination.name!r} has no tensor {listed(sorted(missing))}"
            )
        checked.add(digests)
