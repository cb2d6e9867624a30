import json

from pytest import approx
from rich.console import Console

from rigs.planner.builders import GB, broadcast, node, topology
from tensorway.cli.views.plan_report import build_report, describe_route, print_report
from tensorway.planner.analysis.report import NodeHop, NodeRoute


def printed(report):
    console = Console(width=120)
    with console.capture() as capture:
        print_report(report, console)
    return capture.get()


def test_the_json_of_two_replicas_behind_an_uplink():
    nodes = node("a", east=8), node("b", west=8), node("c", west=8)
    cluster = topology(*nodes, uplinks=[("east", "west", 2)])
    report = json.loads(json.dumps(build_report(cluster, broadcast("a", "bc", 4 * GB)).json()))
    assert report["bytes"] == 8 * GB
    assert report["traffic"] == [
        {"from": "a", "to": "b", "network": "east", "bytes": 4 * GB},
        {"from": "b", "to": "c", "network": "west", "bytes": 4 * GB},
    ]
    times = [report[f"{kind}_seconds"] for kind in ("lower_bound", "predicted", "direct")]
    assert times == approx([2, 2, 4], rel=0.01)
    assert (report["bottleneck"], report["assumed"]) == ("uplink east -> west", [])


def test_the_report_says_which_speed_it_assumed():
    report = build_report(topology(node("a"), node("b")), broadcast("a", "b"))
    assert "default of 10 Gbit on network 'default' for 'a', 'b'" in printed(report)


def test_names_stay_text_in_a_terminal():
    name = "[red]x\x1b[2J"
    report = build_report(topology(node(name), node("b")), broadcast([name], "b"))
    assert "[red]x\\x1b[2J -> b" in printed(report)
    assert "\x1b[2J" not in printed(report)


def test_a_route_reads_as_chains():
    def described(*hops):
        return describe_route(NodeRoute("a", tuple(NodeHop(*hop, "lan") for hop in hops), 1, 1))

    assert described() == "inside a"
    assert described("ab", "bc") == "a -> b -> c"
    assert described("ab", "bc", "bd", "de") == "a -> b -> c, d; d -> e"
