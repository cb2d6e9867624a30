"""Which of its past writes a trainer's rank can still undo, and so send deltas from.

The records themselves are in shared memory (`memory.history_ring`). The client reports this
description of them at the end of each write, the ledger keeps it, and the coordinator chooses bases
by it.
"""

from typing import NamedTuple

Extent = tuple[int, int]  # where a record starts and stops in the ring


class History(NamedTuple):
    """Record n turns `versions[n]` back into `bases[n]`, and lies from `starts[n]` to `stops[n]`.

    The oldest comes first. Positions count the ring's 32-bit entries, and only rise. Most records
    undo one write, and a few undo many at once.
    """

    capacity: int = 0  # the ring's entries; 0 if the rank was attached without `deltas`
    bases: tuple[int, ...] = ()
    versions: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    stops: tuple[int, ...] = ()

    @property
    def words(self) -> int:
        """About how many 16-bit words a snapshot has. Each that a write changes takes one entry."""
        return 2 * self.capacity

    def between(self, base: int, version: int) -> list[Extent]:
        """The records that lead back from `version` to `base`, newest first, if all are here."""
        found = []
        for number in reversed(range(len(self.bases))):
            if self.versions[number] == version and self.bases[number] >= base:
                found.append((self.starts[number], self.stops[number]))
                if (version := self.bases[number]) == base:
                    return found
        return []
