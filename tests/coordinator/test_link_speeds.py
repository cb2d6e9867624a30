"""Which link is blamed for slow hops. Every NIC is declared at 100 MB/s, and a model is 100 MB."""

from collections import defaultdict

import pytest

from rigs.planner.builders import node, topology
from tensorway.coordinator.registry.link_speeds import LinkSpeeds, TimedHop
from tensorway.core.cluster.links import Link
from tensorway.core.cluster.topology import Topology, Uplink

MB = 1_000_000
LAN = topology(*(node(name, lan=0.1) for name in "tabcd"))
TWO_SITES = Topology(
    (node("t", east=0.1), *(node(name, lan=0.1) for name in "abcd")),
    (Uplink(("east", "lan"), 100 * MB),),
)


def copy(speeds, hops, shape=LAN, size=100 * MB, sharing=1, now=0):
    """`hops` gives each hop's seconds, by the initials of its sender and its receiver."""
    timed = [
        TimedHop(sender, receiver, shape.node(sender).networks[0].network, size, seconds)
        for (sender, receiver), seconds in hops.items()
    ]
    speeds.learn(shape, timed, defaultdict(lambda: sharing), now)
    return {str(link): slow.speed / MB for link, slow in speeds.slow.items()}


@pytest.fixture
def speeds():
    return LinkSpeeds()


@pytest.mark.parametrize(
    "hops",
    [
        {"ta": 1, "ab": 10, "bc": 10, "cd": 1},
        {"tb": 10, "ba": 10, "ac": 10, "cd": 10},  # latency makes starved senders look busy
        {"ta": 1, "ac": 1, "cb": 10},
    ],
)
def test_the_slow_node_of_a_chain_is_found_in_one_copy(speeds, hops):
    assert copy(speeds, hops) == {"into b on lan": 10}


def test_a_link_that_is_full_or_faster_than_declared_teaches_nothing(speeds):
    assert copy(speeds, {"ta": 4, "tb": 4, "tc": 4, "td": 4}) == {}
    assert copy(speeds, {"ta": 8}, sharing=8) == {}
    assert copy(speeds, {"ta": 0.1}) == {}
    assert copy(speeds, {"ta": 0.4}, size=MB) == {}


def test_a_speed_follows_the_link_down_and_up_but_not_its_noise(speeds):
    assert copy(speeds, {"ta": 10}) == {"into a on lan": 10}
    assert copy(speeds, {"ta": 11}) == copy(speeds, {"ta": 9}) == {"into a on lan": 10}
    assert copy(speeds, {"ta": 20}) == {"into a on lan": 5}
    assert copy(speeds, {"ta": 0.004}, size=MB // 4) == {"into a on lan": 5}
    assert copy(speeds, {"ta": 5}) == {"into a on lan": 20}
    assert copy(speeds, {"ta": 1}) == {}


@pytest.mark.parametrize(
    ("shape", "cause"), [(LAN, "out of t on lan"), (TWO_SITES, "uplink east -> lan")]
)
def test_three_slow_receivers_point_to_the_link_that_they_share(speeds, shape, cause):
    copy(speeds, {"ta": 10}, shape)
    copy(speeds, {"tb": 10}, shape)
    assert copy(speeds, {"tc": 10}, shape) == {cause: 10}
    assert copy(speeds, {"td": 10}, shape) == {cause: 10}
    assert copy(speeds, {"td": 1}, shape) == {}


def test_a_sender_that_was_seen_to_be_fast_is_not_blamed(speeds):
    for name in "abc":
        copy(speeds, {f"t{name}": 10})
        found = copy(speeds, {"td": 1})
    assert found == {f"into {name} on lan": 10 for name in "abc"}


def test_a_slow_node_that_serves_does_not_get_its_reader_blamed(speeds):
    copy(speeds, {"ta": 10})
    assert copy(speeds, {"ab": 10}) == {"into a on lan": 10, "out of a on lan": 10}


def test_a_speed_is_forgotten_with_its_node_or_when_nothing_confirms_it(speeds):
    copy(speeds, {"ta": 10, "cb": 10, "ad": 1})
    copy(speeds, {"ta": 10}, now=500)
    speeds.forget_old(700)
    assert speeds.for_planning(LAN, has_gpus=False) == {Link("a", "lan", "in"): 10 * MB}
    assert speeds.for_planning(LAN, has_gpus=True) == {}
    speeds.forget_node("a")
    assert speeds.slow == {}
