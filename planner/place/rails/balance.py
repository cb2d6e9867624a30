"""Divides bytes among rails, so that no link works for longer than the routing planned.

`assign` describes the bytes as claims. A claim gets the rails that it likes best while those have
room. It borrows others only for what does not fit, so an idle GPU relays only where that pays.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from math import ceil, inf
from typing import NamedTuple

from tensorway.planner.model.resources import Resource
from tensorway.planner.place.rails.gpus import Rails

# A claim stays whole if that keeps its links within this multiple of the planned time.
_TOLERATED_SLOWDOWN = 1.005
# A claim is not cut to fill a gap that is smaller than this fraction of it.
_SMALLEST_SHARE = 1 / 64
# Bytes that fit nowhere are dealt out in slices of about this fraction of a NIC's load.
_SLICE = 1 / 64

Links = Counter[Resource]  # how many times each byte crosses each link
CHOICES = 4


class Claim(NamedTuple):
    """Bytes that have the same links to cross, and like the same rails."""

    size: float
    # CHOICES lists of rails, the best first. Every rail is in the last.
    choices: tuple[Sequence[int], ...]
    links: Callable[[int], Links]  # on a given rail
    # If these are given, the claim keeps away from their GPUs that have many peers. A node is
    # listed once for each hop that starts or ends there.
    crowded_nodes: Sequence[int] = ()


class RailLoads:
    """The bytes on each link so far, and the peers of the GPUs on crowded nodes."""

    def __init__(self, rails: Rails) -> None:
        self._rails = rails
        self._bytes: defaultdict[Resource, float] = defaultdict(float)
        self._peers: Counter[int] = Counter()
        self._slice = _SLICE * rails.seconds * min(rails.network.nic_bandwidth)

    def balance(self, claims: Sequence[Claim]) -> list[dict[int, float]]:
        """Return each claim's bytes by rail. All get their first choice before any its second."""
        shares: list[dict[int, float]] = [{} for _ in claims]
        left = [claim.size for claim in claims]
        for choice in range(CHOICES):
            for number, claim in enumerate(claims):
                if left[number] and claim.choices[choice]:
                    left[number] = self._fill(claim, choice, left[number], shares[number])
        for claim, size, own in zip(claims, left, shares, strict=True):
            if size:
                self._overfill(claim, size, own)
        return shares

    def _fill(self, claim: Claim, choice: int, left: float, shares: dict[int, float]) -> float:
        """Put a claim's bytes on the rails of one choice, and return how many did not fit."""
        seconds = self._rails.seconds
        for rail in self._by_peers(claim, choice):
            links = claim.links(rail)
            if self._room(links, seconds * _TOLERATED_SLOWDOWN) >= left:
                self._add(claim, rail, links, left, shares)
                return 0
            if (room := self._room(links, seconds)) > claim.size * _SMALLEST_SHARE:
                self._add(claim, rail, links, room, shares)
                left -= room
        return left

    def _by_peers(self, claim: Claim, choice: int) -> Iterable[int]:
        """Yield the rails of a choice. Those with too many peers come last of all."""
        rails, full = self._rails, []
        for rail in claim.choices[choice]:
            ends = ((node, rails.gpu(node, rail)) for node in claim.crowded_nodes)
            if any(self._peers[gpu] >= rails.most_peers(node) for node, gpu in ends):
                full.append(rail)
            else:
                yield rail
        if choice == CHOICES - 1:
            yield from full

    def _overfill(self, claim: Claim, size: float, shares: dict[int, float]) -> None:
        """Give each slice of what fits nowhere to the rail whose busiest link it delays least."""
        links = {rail: claim.links(rail) for rail in (*shares, *claim.choices[-1])}
        count = min(ceil(size / self._slice), round(4 / _SLICE))
        for _ in range(count):
            rail = min(links, key=lambda rail: self._busiest(links[rail], size / count))
            self._add(claim, rail, links[rail], size / count, shares)

    def _room(self, links: Links, seconds: float) -> float:
        rooms = ((link.bandwidth * seconds - self._bytes[link]) / n for link, n in links.items())
        return min(rooms, default=inf)

    def _busiest(self, links: Links, size: float) -> float:
        return max((self._bytes[link] + size * n) / link.bandwidth for link, n in links.items())

    def _add(
        self, claim: Claim, rail: int, links: Links, size: float, shares: dict[int, float]
    ) -> None:
        if rail not in shares:
            self._peers.update(self._rails.gpu(node, rail) for node in claim.crowded_nodes)
        shares[rail] = shares.get(rail, 0) + size
        for link, times in links.items():
            self._bytes[link] += size * times
