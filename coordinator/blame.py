"""Finds the cause of a failed attempt among its echoes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorway.core.errors import InputError, LinkError, TensorwayError


@dataclass(frozen=True)
class Fault:
    """What another attempt must do without. With nothing named and no `retry`, none would help."""

    error: TensorwayError
    retry: bool = False
    sets: Mapping[str, TensorwayError] = field(default_factory=dict)
    links: frozenset[tuple[str, str]] = frozenset()


def blame(
    lost: Mapping[str, TensorwayError],
    errors: Mapping[str, TensorwayError],
    sets: Mapping[str, TensorwayError],
) -> Fault | None:
    """From the nodes that were lost and each node's own error.

    A run that fails closes its connections, so its peers all report a broken link. A link is only
    to blame if nothing else is, and its far end did not fail for a reason of its own.
    """
    if bad_input := [error for error in errors.values() if isinstance(error, InputError)]:
        return Fault(bad_input[0], retry=bool(sets), sets=sets)
    own = [error for error in errors.values() if not isinstance(error, LinkError)]
    if causes := [*lost.values(), *own]:
        return Fault(causes[0], retry=True, sets=sets)
    links = {node: error for node, error in errors.items() if isinstance(error, LinkError)}
    first = {
        node: error
        for node, error in links.items()
        if error.node not in links or links[error.node].node == node
    } or links
    if not first:
        return None
    pairs = frozenset((node, error.node) for node, error in first.items() if node != error.node)
    node, error = next(iter(first.items()))
    return Fault(TensorwayError(f"node {node}: {error}"), retry=True, links=pairs)
