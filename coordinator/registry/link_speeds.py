"""Learns from finished copies which links are far slower than they were declared.

Senders report how long the network took over each hop. A hop crosses two or three links, and
cannot say which of them was slow, so the receiver's is blamed first. That is the cheapest mistake:
the receiver gets a copy of its own, and the next copy shows whether the sender is fast without it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorway.core.cluster.links import Link
from tensorway.core.cluster.topology import DEFAULT_BANDWIDTH, Topology, TransportKind

_SLOW_SHARE = 1 / 3  # of its declared speed, below which a link counts as slow
_LEAST_SECONDS = 0.5  # a shorter hop may have met only a passing burst of other traffic
# Each new speed means a new plan, so smaller changes are ignored.
_NOTABLE_CHANGE = 1.3
# If this many slow receivers have a link in common, that link is the likelier cause.
_COMMON_CAUSE = 3
# Plans may avoid a slow link altogether. It is then tried again after this many seconds.
_FORGET_SECONDS = 600.0


class TimedHop(NamedTuple):
    sender: str
    receiver: str
    network: str  # the sender's
    bytes: int
    seconds: float


@dataclass
class SlowLink:
    speed: float
    declared: float
    measured_at: float
    # The other links of the hop that found it slow, unless they have since been seen to be fast.
    suspects: set[Link] = field(default_factory=set)


class LinkSpeeds:
    def __init__(self) -> None:
        self.slow: dict[Link, SlowLink] = {}

    def learn(
        self, topology: Topology, timed: Iterable[TimedHop], sharing: Mapping[str, int], now: float
    ) -> None:
        """`sharing` has, for each node, how many attempts used it during this one, with this."""
        paths = {hop: path for hop in timed if (path := _path(topology, hop))}
        crossing: dict[Link, list[TimedHop]] = defaultdict(list)
        declared: dict[Link, float] = {}
        for hop, path in paths.items():
            declared |= path
            for link in path:
                crossing[link].append(hop)

        def is_slow(hop: TimedHop) -> bool:
            """Whether it took long though none of its links was full, of this copy or another."""
            shares = max(sharing[hop.sender], sharing[hop.receiver])
            return hop.seconds >= _LEAST_SECONDS and all(
                shares * _total(crossing[link]) / hop.seconds < _SLOW_SHARE * declared[link]
                for link in paths[hop]
            )

        slow = [hop for hop in paths if is_slow(hop)]
        # A node that is fed slowly sends slowly, whatever its links can do.
        starved = {hop.receiver for hop in slow}
        for hop in [hop for hop in slow if hop.sender not in starved] or slow:
            self._blame({link: _peak(crossing[link]) for link in paths[hop]}, declared, now)
        for link, hops in crossing.items():
            self._note_speed(link, hops, now)
        self._find_common_causes(crossing, declared, now)

    def for_planning(self, topology: Topology, has_gpus: bool) -> dict[Link, float]:
        """Leaves out what GPUs would cross by NCCL, whose speed TCP's says nothing about."""

        def by_nccl(link: Link) -> bool:
            return link.direction != "" and (
                topology.node(link.owner).gpu_transport(link.network) is TransportKind.NCCL
            )

        return {
            link: slow.speed for link, slow in self.slow.items() if not (has_gpus and by_nccl(link))
        }

    def forget_node(self, node: str) -> None:
        """A node that comes back may have other links, or other declared speeds."""
        for link in [link for link in self.slow if link.direction and link.owner == node]:
            del self.slow[link]

    def forget_old(self, now: float) -> None:
        for link, slow in list(self.slow.items()):
            if now - slow.measured_at > _FORGET_SECONDS:
                del self.slow[link]

    def _blame(self, seen: dict[Link, float], declared: dict[Link, float], now: float) -> None:
        """`seen` has the speed of each link of one slow hop, the sender's first."""
        out, *_, into = seen
        known = [link for link in seen if link in self.slow]
        if known:
            link = known[0]
            slow = self.slow[link]
            if seen[link] * _NOTABLE_CHANGE < slow.speed:
                slow.speed = seen[link]
            slow.measured_at = now
            return
        # A NIC that is slow in one direction is probably slow in the other.
        link = out if out._replace(direction="in") in self.slow else into
        self.slow[link] = SlowLink(seen[link], declared[link], now, seen.keys() - {link})

    def _note_speed(self, link: Link, hops: list[TimedHop], now: float) -> None:
        """A link is at least as fast as it has just been."""
        if not self.slow:
            return
        speed, size = _peak(hops), _total(hops)
        for other, slow in list(self.slow.items()):
            # A few bytes get through any link quickly, in a burst.
            if size < slow.speed * _LEAST_SECONDS:
                continue
            if other != link:
                if speed >= _SLOW_SHARE * slow.declared or speed > slow.speed / _SLOW_SHARE:
                    slow.suspects.discard(link)
            elif speed >= _SLOW_SHARE * slow.declared:
                del self.slow[link]
            elif speed * _NOTABLE_CHANGE > slow.speed:
                slow.measured_at = now
                if speed > slow.speed * _NOTABLE_CHANGE:
                    slow.speed = speed

    def _find_common_causes(
        self, crossing: Mapping[Link, list[TimedHop]], declared: Mapping[Link, float], now: float
    ) -> None:
        counts = Counter(link for slow in self.slow.values() for link in slow.suspects)
        common = [link for link in crossing if counts[link] >= _COMMON_CAUSE]
        if not common:
            return
        # An uplink has no direction, so it comes before a sender's NIC.
        cause = min(common, key=lambda link: link.direction)
        cleared = [link for link, slow in self.slow.items() if cause in slow.suspects]
        speed = max(_peak(crossing[cause]), *(self.slow.pop(link).speed for link in cleared))
        self.slow[cause] = SlowLink(min(speed, declared[cause]), declared[cause], now)


def _total(hops: list[TimedHop]) -> int:
    return sum(hop.bytes for hop in hops)


def _peak(hops: list[TimedHop]) -> float:
    """Gives the highest speed that these hops reached together, if they all began at once."""
    peak, size = 0.0, 0
    for hop in sorted(hops, key=lambda hop: hop.seconds):
        size += hop.bytes
        peak = max(peak, size / hop.seconds)
    return peak


def _path(topology: Topology, hop: TimedHop) -> dict[Link, float]:
    """Gives the links that a hop crossed, with their declared speeds. None, if a node has left."""
    speeds = [
        {m.network: m.bandwidth or DEFAULT_BANDWIDTH for m in topology.node(name).networks}
        if name in topology.by_name
        else {}
        for name in (hop.sender, hop.receiver)
    ]
    if hop.network not in speeds[0]:
        return {}
    path = {Link(hop.sender, hop.network, "out"): speeds[0][hop.network]}
    for network in sorted(speeds[1], key=lambda name: name != hop.network):
        if network != hop.network:
            pair = {hop.network, network}
            if not (speed := sum(u.bandwidth for u in topology.uplinks if set(u.between) == pair)):
                continue
            path[Link(hop.network, network)] = speed
        return path | {Link(hop.receiver, network, "in"): speeds[1][network]}
    return {}
