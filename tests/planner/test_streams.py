"""How many TCP connections a fast link gets, and what is predicted when it gets too few."""

from dataclasses import replace

import pytest

from rigs.planner.builders import GB, broadcast, node, topology
from rigs.planner.checks import solved
from tensorway.core.cluster.registers import RegisterSet
from tensorway.planner.analysis.report import analyse


def connections(analysis, name):
    channels = (c for program in analysis.plan.nodes[name].programs for c in program.channels)
    return sum(channel.outgoing for channel in channels)


@pytest.mark.parametrize(("gbit", "count"), [(1, 1), (25, 4), (100, 7), (400, 25)])
def test_a_link_gets_enough_connections_of_16_gbit(gbit, count):
    cluster = topology(*(node(name, net=gbit / 8) for name in "abc"))
    for replicas in (["b"], ["b", "c"]):
        analysis = solved(cluster, broadcast(["a"], replicas), 64 * 8 / gbit)
        assert connections(analysis, "a") == count


def test_a_slow_uplink_needs_no_more_connections_for_its_fast_nics():
    cluster = topology(node("a", east=50), node("b", west=50), uplinks=[("east", "west", 1)])
    assert connections(solved(cluster, broadcast(["a"], ["b"]), 64), "a") <= 4


def test_the_prediction_is_no_faster_than_the_connections():
    nodes = [node(name, net=50) for name in "ab"]
    small = analyse(topology(*nodes), broadcast(["a"], ["b"], 4 << 20))
    assert connections(small, "a") == 1 and small.simulation.seconds >= (4 << 20) / (2 * GB)
    cramped = node("b", registers=RegisterSet((64 << 10,)), net=50)
    assert analyse(topology(nodes[0], cramped), broadcast(["a"], ["b"])).simulation.seconds > 4
    nodes[0] = replace(nodes[0], networks=(replace(nodes[0].networks[0], encrypt=True),))
    secured = analyse(topology(*nodes), broadcast(["a"], ["b"]))
    assert secured.simulation.seconds >= 64 / 0.5 / connections(secured, "a")
