"""Leaves tied tensors' extra names out of a copy.

Tied tensors are one memory under several names, so copying one of the names fills them all.
"""

from collections.abc import Sequence
from functools import lru_cache

from tensorway.coordinator.registry.sets import SetRecord, Ties
from tensorway.coordinator.resolve.selection import Names
from tensorway.core.tensors.layout import SetLayout


def names_to_copy(
    sources: Sequence[SetRecord], destinations: Sequence[SetRecord], names: Names, verify: bool
) -> Names:
    """Gives `names` without those that another name fills.

    With `verify`, every name that the source has is kept, so that a difference is found.
    """
    if not all(each.ties for each in destinations):
        return names
    choices = {
        _choose(each.layout, each.ties, sources[0].layout, names, verify) for each in destinations
    }
    return choices.pop() if len(choices) == 1 else names


@lru_cache(1024)
def _choose(layout: SetLayout, ties: Ties, source: SetLayout, names: Names, verify: bool) -> Names:
    wanted = frozenset(layout.tensors) if names is None else names
    aliases: set[str] = set()
    for group in ties:
        asked = [name for name in group if name in wanted]
        if offered := [name for name in asked if name in source.tensors]:
            aliases |= set(asked) - set(offered if verify else offered[:1])
    return wanted - aliases if aliases else names
