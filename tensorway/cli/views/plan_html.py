"""Renders the page of `plan --html`: the routes, the loads, and a timeline for each device.

The page is one file that loads nothing from the network. Every name in it must go through `text`,
which escapes it.
"""

from collections.abc import Iterable, Sequence
from importlib import resources
from string import Template
from typing import NamedTuple

from tensorway.cli.views.plan_diagram import MAX_ARROWS, Diagram, draw, text
from tensorway.cli.views.plan_report import PlanReport, describe_route, describe_speed
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.units import format_bandwidth, format_seconds, format_size

_MAX_ROWS = 1000
# If a device has more peers than this for one kind of work, their bars are merged into one.
_MAX_BARS = 4
_TICKS = 4
_PREPOSITIONS = {"receive": "from", "copy": "from", "send": "to"}


class _Bar(NamedTuple):
    start: float
    stop: float
    size: int


def render_html(report: PlanReport) -> str:
    diagram = draw(report)
    seconds = report.analysis.simulation.seconds
    page = Template(resources.files(__package__).joinpath("plan_page.html").read_text("utf-8"))
    return page.substitute(
        summary="".join(
            f"<div><dt>{name}</dt><dd>{text(value)}</dd><dd class=note>{text(note)}</dd></div>"
            for name, value, note in report.summary
        ),
        assumptions="".join(f"<li>Assumed {text(each)}.</li>" for each in report.assumptions),
        warnings="".join(f"<p>Warning: {text(w)}</p>" for w in report.analysis.plan.warnings),
        legend=_legend(report, diagram),
        topology=diagram.svg,
        routes=_routes(report, diagram),
        loads=_loads(report),
        ticks="".join(
            f"<span>{format_seconds(seconds * tick / _TICKS) if tick else 0}</span>"
            for tick in range(_TICKS + 1)
        ),
        timeline=_timeline(report),
    )


def _legend(report: PlanReport, diagram: Diagram) -> str:
    items = [
        f'<li class="net{n}"><i></i>{text(name)}</li>' for name, n in diagram.colour_of.items()
    ]
    for uplink in report.topology.uplinks:
        ends = " and ".join(uplink.between)
        items.append(f"<li>uplink between {text(ends)}: {format_bandwidth(uplink.bandwidth)}</li>")
    if (count := len(report.analysis.plan.traffic)) > MAX_ARROWS:
        items.append(f"<li>the largest {MAX_ARROWS} of {count:,} flows are drawn</li>")
    return "".join(items)


def _routes(report: PlanReport, diagram: Diagram) -> str:
    rows = []
    for route in report.analysis.routes[:_MAX_ROWS]:
        arrows = " ".join(str(diagram.arrow_of[h]) for h in route.hops if h in diagram.arrow_of)
        cells = (describe_route(route), format_size(route.size), format_size(route.chunk))
        rows.append(f'<tr tabindex="0" data-flows="{arrows}">{_cells(cells)}</tr>')
    return _rows(rows, len(report.analysis.routes))


def _loads(report: PlanReport) -> str:
    rows = []
    for load in report.loads[:_MAX_ROWS]:
        busy = load.seconds / report.analysis.simulation.seconds
        cells = (str(load.resource), describe_speed(load.resource), format_size(load.size))
        meter = f'<td><span class="meter"><i style="width:{busy:.1%}"></i></span>{busy:.0%}</td>'
        rows.append(f"<tr>{_cells(cells)}{meter}</tr>")
    return _rows(rows, len(report.loads))


def _cells(values: Iterable[str]) -> str:
    return "".join(f"<td>{text(value)}</td>" for value in values)


def _rows(rows: Sequence[str], count: int) -> str:
    rest = f"<tr><td>and {count - len(rows):,} more</td></tr>" if count > len(rows) else ""
    return "".join(rows) + rest


def _timeline(report: PlanReport) -> str:
    simulation = report.analysis.simulation
    spans = map(_Bar, simulation.start.tolist(), simulation.stop.tolist(), simulation.size.tolist())
    bars: dict[DeviceId, dict[str, dict[DeviceId, list[_Bar]]]] = {}
    for (sender, receiver, transport, *_), bar in zip(simulation.wiring.paths, spans, strict=True):
        ends = [(sender, "send", receiver), (receiver, "receive", sender)]
        for device, kind, peer in ends if transport else [(receiver, "copy", sender)]:
            bars.setdefault(device, {}).setdefault(kind, {}).setdefault(peer, []).append(bar)
    first = {
        device: min(bar.start for peers in kinds.values() for own in peers.values() for bar in own)
        + ("receive" in kinds) * 1e-9
        for device, kinds in bars.items()
    }
    return "".join(
        f'<div class="device"><b>{text(device)}</b>'
        f"<div>{_device_bars(bars[device], simulation.seconds)}</div></div>"
        for device in sorted(bars, key=lambda device: (first[device], device))
    )


def _device_bars(kinds: dict[str, dict[DeviceId, list[_Bar]]], seconds: float) -> str:
    parts = []
    for kind, preposition in _PREPOSITIONS.items():
        peers = {str(peer): own for peer, own in kinds.get(kind, {}).items()}
        if len(peers) > _MAX_BARS:
            peers = {f"{len(peers)} devices": [bar for own in peers.values() for bar in own]}
        for peer, own in peers.items():
            start, stop = min(bar.start for bar in own), max(bar.stop for bar in own)
            label = text(f"{kind} {format_size(sum(bar.size for bar in own))} {preposition} {peer}")
            when = f"{format_seconds(start)} to {format_seconds(stop)}"
            style = f"left:{start / seconds:.2%};width:{(stop - start) / seconds:.2%}"
            parts.append(
                f'<p title="{label}: {when}"><i class="{kind}" style="{style}"></i>'
                f"<span>{label}</span></p>"
            )
    return "".join(parts)
