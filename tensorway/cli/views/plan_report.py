"""Summarises a plan for `tensorway plan`, as JSON or as tables in a terminal.

`submit` and the HTML page use the same report.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tensorway.core.cluster.topology import Topology
from tensorway.core.errors import listed
from tensorway.core.plans.problem import CopyProblem
from tensorway.core.units import format_bandwidth, format_seconds, format_size, format_speed
from tensorway.planner.analysis.report import Analysis, NodeHop, NodeRoute, analyse
from tensorway.planner.model.resources import Resource
from tensorway.telemetry.text import printable

_ROWS_SHOWN = 12
_LONGEST_CHAIN = 8


class ResourceLoad(NamedTuple):
    """The number of bytes that the plan sends through one resource, such as a NIC."""

    resource: Resource
    size: int

    @property
    def seconds(self) -> float:
        return self.size / self.resource.bandwidth


@dataclass(frozen=True)
class PlanReport:
    topology: Topology
    analysis: Analysis

    @cached_property
    def loads(self) -> list[ResourceLoad]:
        """The load on each resource, with the busiest first."""
        loads = (ResourceLoad(*pair) for pair in self.analysis.simulation.loads.items())
        return sorted(loads, key=lambda load: (-load.seconds, load.resource))

    @cached_property
    def assumptions(self) -> list[str]:
        """A sentence for each speed that the plan relies on and the topology does not state."""
        owners: dict[tuple[str, str, float], set[str]] = {}
        for resource, _ in self.loads:
            if resource.assumed:
                key = (resource.kind, resource.name, resource.bandwidth)
                owners.setdefault(key, set()).add(resource.owner)
        return [_assumption(*key, sorted(names)) for key, names in sorted(owners.items())]

    @property
    def summary(self) -> list[tuple[str, str, str]]:
        """The headline figures, as rows of (name, value, note)."""
        analysis = self.analysis
        predicted, bound = analysis.simulation.seconds, analysis.bound
        rows = [("Written", format_size(analysis.plan.bytes), "")]
        if self.loads:
            over = f"; the plan takes {predicted / bound.seconds:.2f}x" if bound.seconds else ""
            direct, busiest = analysis.direct_seconds, self.loads[0].resource
            rows += [
                ("Predicted", format_seconds(predicted), "simulated"),
                ("Lower bound", format_seconds(bound.seconds), f"by {bound.method}{over}"),
                ("Direct sends", format_seconds(direct), f"{direct / predicted:.2f}x the plan"),
                ("Bottleneck", str(busiest), describe_speed(busiest)),
            ]
        if analysis.plan.gpu_peers:
            memory = format_size(analysis.plan.gpu_peer_bytes)
            note = f"NCCL communicators on one GPU, in an estimated {memory}"
            rows.append(("GPU peers", str(analysis.plan.gpu_peers), note))
        return [*rows, ("Planned in", format_seconds(analysis.planning_seconds), "")]

    def json(self) -> dict[str, Any]:
        analysis = self.analysis
        return {
            "bytes": analysis.plan.bytes,
            "predicted_seconds": analysis.simulation.seconds,
            "lower_bound_seconds": analysis.bound.seconds,
            "lower_bound_method": analysis.bound.method,
            "direct_seconds": analysis.direct_seconds,
            "planning_seconds": analysis.planning_seconds,
            "traffic": [
                _hop_json(row.sender, row.receiver, row.network) | {"bytes": row.bytes}
                for row in analysis.plan.traffic
            ],
            "routes": [
                {
                    "source": route.source,
                    "hops": [_hop_json(*hop) for hop in route.hops],
                    "bytes": route.size,
                    "chunk_size": route.chunk,
                }
                for route in analysis.routes
            ],
            "loads": [
                {
                    "resource": str(load.resource),
                    "kind": load.resource.kind,
                    "bytes_per_second": load.resource.bandwidth,
                    "bytes": load.size,
                    "seconds": load.seconds,
                }
                for load in self.loads
            ],
            "bottleneck": str(self.loads[0].resource) if self.loads else None,
            "assumed": self.assumptions,
            "gpu_peers": analysis.plan.gpu_peers,
            "gpu_peers_estimated_bytes": analysis.plan.gpu_peer_bytes,
            "warnings": list(analysis.plan.warnings),
        }


def build_report(topology: Topology, problem: CopyProblem) -> PlanReport:
    return PlanReport(topology, analyse(topology, problem))


def print_report(report: PlanReport, console: Console) -> None:
    routes = [
        (describe_route(route), format_size(route.size), format_size(route.chunk))
        for route in report.analysis.routes[: _ROWS_SHOWN + 1]
    ]
    _print_table(console, ("Route", "Bytes", "Chunk"), routes, len(report.analysis.routes))
    seconds = report.analysis.simulation.seconds
    loads = [
        (str(resource), describe_speed(resource), format_size(size), f"{busy / seconds:.0%}")
        for resource, size, busy in ((*load, load.seconds) for load in report.loads)
    ]
    _print_table(console, ("Resource", "Speed", "Bytes", "Busy"), loads, len(loads))
    summary = Table.grid(padding=(0, 2))
    summary.add_column(style="bold", no_wrap=True)
    summary.add_column(overflow="fold")
    for name, value, note in report.summary:
        summary.add_row(name, _plain(f"{value} ({note})" if note else value))
    for assumption in report.assumptions:
        summary.add_row("Assumed", _plain(assumption))
    for warning in report.analysis.plan.warnings:
        summary.add_row("Warning", _plain(warning))
    console.print(summary)


def describe_route(route: NodeRoute) -> str:
    """Returns text such as `a -> b -> c` for a chain, or `a -> b, c; c -> d` for a tree."""
    if not route.hops:
        return f"inside {route.source}"
    receivers: dict[str, list[NodeHop]] = {}
    for hop in route.hops:
        receivers.setdefault(hop.sender, []).append(hop)
    # The key is the node in which a chain ends, or from which it branches.
    chains: dict[str, list[str]] = {}
    for sender, hops in receivers.items():
        chain = chains.pop(sender, [sender])
        names = [hop.receiver for hop in hops]
        chains[names[0] if len(names) == 1 else sender] = [*chain, _shortened(names, ", ")]
    return _shortened([_shortened(chain, " -> ") for chain in chains.values()], "; ")


def describe_speed(resource: Resource) -> str:
    on_network = resource.kind in ("nic", "uplink")
    speed = (format_bandwidth if on_network else format_speed)(resource.bandwidth)
    return f"{speed}, assumed" if resource.assumed else speed


def _shortened(parts: list[str], separator: str) -> str:
    if len(parts) > _LONGEST_CHAIN + 2:
        parts = [*parts[:3], f"({len(parts) - 4} more)", parts[-1]]
    return separator.join(parts)


def _assumption(kind: str, name: str, bandwidth: float, owners: list[str]) -> str:
    who = listed(owners, 4)
    if kind == "nic":
        speed = format_bandwidth(bandwidth)
        return f"the default of {speed} on network {name!r} for {who}, where none is declared"
    what = "copies into" if kind == "memory" else f"the {name} of"
    return f"the default of {format_speed(bandwidth)} for {what} {who}"


def _hop_json(sender: str, receiver: str, network: str) -> dict[str, Any]:
    return {"from": sender, "to": receiver, "network": network}


def _plain(text: str) -> Text:
    return Text(printable(text))


def _print_table(
    console: Console, headings: Sequence[str], rows: Sequence[Sequence[str]], count: int
) -> None:
    if not rows:
        return
    table = Table(box=None, pad_edge=False)
    table.add_column(headings[0], overflow="fold")
    for heading in headings[1:]:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows[:_ROWS_SHOWN]:
        table.add_row(*map(_plain, row))
    if count > _ROWS_SHOWN:
        table.add_row(Text(f"and {count - _ROWS_SHOWN} more: see --json or --html", "dim"))
    console.print(table)
    console.print()
