"""Lets a delivery sleep until the thing that it waits for has changed.

Whoever finds that a delivery cannot start gives a `Blocked`, which names the events that could
change that. The scheduler parks the delivery under them. The registries announce each event with
`wake`, and the scheduler looks only at what was woken, so a waiting delivery costs nothing.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, TypeVar

W = TypeVar("W", bound=Hashable)

_REMEMBERED_KEYS = 16_384


class Event(Enum):
    """The first item of a key. Each comment gives the key's other items."""

    MEMBERS = auto()  # a set: a rank joined, left, froze, thawed, was suspended or resumed
    VERSIONS = auto()  # a set: it began, finished or lost a version
    COPIES = auto()  # an origin: a replica gained or lost one of its versions, or can now serve it
    LOCKS = auto()  # a set: an agent that refused an attempt has freed one of its locks
    USE = auto()  # a set: another transfer has stopped reading, writing or claiming it
    SNAPSHOTS = auto()  # a set: one of its snapshots is no longer being read
    TAG = auto()  # a set and a tag: one more rank is ready
    NODE = auto()  # a node: it left or is leaving, a worker came back, or some lock is free
    SLOTS = auto()  # a `SlotNeed`, and whether it is a page copy's: those slots are free
    BATCH = auto()  # the number of its first delivery: one has ended, so the rest need less
    PLAN = auto()  # nothing: the planning process has finished a plan


Key = tuple[Hashable, ...]


@dataclass(frozen=True)
class Blocked:
    # A function, if the words take work to find or change while the delivery sleeps.
    reason: str | Callable[[], str]
    keys: tuple[Key, ...] = ()
    until: float | None = None  # it is also woken at this time
    # Events about versions with lower numbers than this do not wake it.
    min_version: float = -math.inf

    def __str__(self) -> str:
        return self.reason if isinstance(self.reason, str) else self.reason()


class Waits(Generic[W]):
    def __init__(self) -> None:
        self.clock = 0  # counts events
        self._blocked: dict[W, Blocked] = {}
        # Under each key, its waiters in order, each with its `min_version`.
        self._parked: dict[Key, dict[W, float]] = {}
        self._woken: dict[W, None] = {}
        self._timers: list[tuple[float, int, W]] = []
        self._timer_numbers = itertools.count()
        # The `clock` of each key's last event. It is emptied when full, at clock `_forgotten_at`.
        self._woken_at: dict[Key, int] = {}
        self._forgotten_at = 0

    def park(self, waiter: W, blocked: Blocked) -> None:
        self.forget(waiter)
        self._blocked[waiter] = blocked
        for key in blocked.keys:
            self._parked.setdefault(key, {})[waiter] = blocked.min_version
        if blocked.until is not None:
            heapq.heappush(self._timers, (blocked.until, next(self._timer_numbers), waiter))

    def forget(self, waiter: W) -> None:
        self._woken.pop(waiter, None)
        if (blocked := self._blocked.pop(waiter, None)) is not None:
            for key in set(blocked.keys):
                del self._parked[key][waiter]
                if not self._parked[key]:
                    del self._parked[key]

    def first(self, key: Key) -> W | None:
        """The waiter that has been parked longest under this key."""
        return next(iter(self._parked.get(key, ())), None)

    def wake(self, key: Key, version: float = math.inf) -> None:
        """Announces an event. `version` is the highest version number that it concerns."""
        if len(self._woken_at) >= _REMEMBERED_KEYS:
            self._woken_at, self._forgotten_at = {}, self.clock
        self.clock += 1
        self._woken_at[key] = self.clock
        for waiter in [w for w, least in self._parked.get(key, {}).items() if least <= version]:
            self.wake_one(waiter)

    def wake_one(self, waiter: W) -> None:
        self.forget(waiter)
        self._woken[waiter] = None

    def wake_due(self, now: float) -> None:
        while self._timers and self._timers[0][0] <= now:
            until, _, waiter = heapq.heappop(self._timers)
            if waiter in self._blocked and self._blocked[waiter].until == until:
                self.wake_one(waiter)

    def happened_since(self, keys: Iterable[Key], clock: int) -> bool:
        """Whether one of these events came after `clock`. If in doubt, it says yes."""
        return any(self._woken_at.get(key, self._forgotten_at) > clock for key in keys)

    def take_woken(self) -> list[W]:
        woken, self._woken = list(self._woken), {}
        return woken
