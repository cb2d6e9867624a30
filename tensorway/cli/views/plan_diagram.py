"""Draws the nodes and the traffic between them as SVG, for the page of `plan --html`.

Nodes stand in columns, with sources on the left, then relays, then destinations.
"""

from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from tensorway.cli.views.plan_report import PlanReport
from tensorway.core.cluster.topology import DEFAULT_BANDWIDTH, Node
from tensorway.core.units import format_bandwidth, format_size
from tensorway.planner import Traffic
from tensorway.telemetry.text import printable

MAX_ARROWS = 600
# With more arrows than this, only those of the route that the user picks are labelled.
_MAX_LABELLED = 12
_ROLES = ("source", "source and destination", "relay", "destination", "idle")
_COLOURS = 6
_WIDTH, _HEIGHT = 168, 54
_COLUMN, _ROW, _MARGIN, _HEADING = 300, 76, 16, 34


def text(value: object) -> str:
    return escape(printable(value))


@dataclass(frozen=True)
class Diagram:
    svg: str
    # Maps (sender, receiver, network) to the number in the id of its arrow's element.
    arrow_of: dict[tuple[str, str, str], int]
    colour_of: dict[str, int]  # Maps each network to the number of its colour.


class _Position(NamedTuple):
    column: int
    x: float
    y: float


def draw(report: PlanReport) -> Diagram:
    columns = _columns(report)
    tallest = max((len(nodes) for _, nodes in columns), default=1)
    positions = {
        node.name: _Position(
            column,
            _MARGIN + column * _COLUMN,
            _HEADING + (row + min((tallest - len(nodes)) / 2, 3)) * _ROW,
        )
        for column, (_, nodes) in enumerate(columns)
        for row, node in enumerate(nodes)
    }
    networks = sorted({m.network for node in report.topology.nodes for m in node.networks})
    colour_of = {network: number % _COLOURS for number, network in enumerate(networks)}
    traffic = sorted(report.analysis.plan.traffic, key=lambda row: -row.bytes)[:MAX_ARROWS]
    crowded = "crowded" if len(traffic) > _MAX_LABELLED else ""
    parts = [
        _arrow(number, row, positions, traffic[0].bytes, colour_of[row.network])
        for number, row in enumerate(traffic)
    ]
    busiest = report.loads[0].resource if report.loads else None
    bottleneck = busiest.owner.partition("/")[0] if busiest and busiest.kind != "uplink" else None
    for column, (role, nodes) in enumerate(columns):
        centre = _MARGIN + column * _COLUMN + _WIDTH / 2
        parts.append(f'<text class="role" x="{centre}" y="18">{role}</text>')
        parts += [
            _node_shape(node, role, positions[node.name], node.name == bottleneck) for node in nodes
        ]
    width, height = len(columns) * _COLUMN, _HEADING + tallest * _ROW
    svg = (
        f'<svg id="topology" class="{crowded}" role="img" aria-label="Nodes and their flows" '
        f'viewBox="0 0 {width} {height}" style="min-width:{width * 0.6}px;max-width:{width}px">'
        f"{''.join(parts)}</svg>"
    )
    return Diagram(svg, {row[:3]: number for number, row in enumerate(traffic)}, colour_of)


def _columns(report: PlanReport) -> list[tuple[str, list[Node]]]:
    """Returns a column for each role. Relays get one for each number of hops from the source."""
    depth: dict[str, int] = {}
    for route in report.analysis.routes:
        own = {route.source: 0}
        for hop in route.hops:
            own[hop.receiver] = own[hop.sender] + 1
        depth = own | depth
    groups: dict[tuple[str, int], list[Node]] = {}
    for node in sorted(report.topology.nodes, key=lambda n: (depth.get(n.name, 0), n.name)):
        role = _role(report, node.name)
        groups.setdefault((role, depth[node.name] if role == "relay" else 0), []).append(node)
    order = sorted(groups, key=lambda key: (_ROLES.index(key[0]), key[1]))
    return [(key[0], groups[key]) for key in order]


def _role(report: PlanReport, name: str) -> str:
    plan = report.analysis.plan.nodes.get(name)
    if plan is None:
        return "idle"
    sides = {b.is_destination for program in plan.programs for b in program.bindings}
    if len(sides) == 2:
        return "source and destination"
    return "relay" if not sides else "destination" if sides.pop() else "source"


def _node_shape(node: Node, role: str, position: _Position, is_bottleneck: bool) -> str:
    nics = [
        f"{member.network} {format_bandwidth(member.bandwidth or DEFAULT_BANDWIDTH)}"
        for member in node.networks
    ]
    kinds = "node" + " idle" * (role == "idle") + " bottleneck" * is_bottleneck
    lines = nics if len(nics) <= 2 else [nics[0], f"and {len(nics) - 1} more networks"]
    top = 17 if len(lines) == 2 else 23
    details = "".join(
        f'<text x="10" y="{top + 15 + 13 * number}">{text(_clipped(line, 26))}</text>'
        for number, line in enumerate(lines)
    )
    tip = "; ".join([node.name, *nics, ", ".join(device.name for device in node.devices)])
    return (
        f'<g class="{kinds}" transform="translate({position.x},{position.y})">'
        f"<title>{text(tip)}</title>"
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="7"/>'
        f'<text class="name" x="10" y="{top}">{text(_clipped(node.name, 19))}</text>{details}</g>'
    )


def _arrow(
    number: int, row: Traffic, positions: dict[str, _Position], largest: int, colour: int
) -> str:
    start, end = positions[row.sender], positions[row.receiver]
    span = end.column - start.column
    x0, y0 = start.x + _WIDTH * (span >= 0), start.y + _HEIGHT / 2 + 9 * (span <= 0)
    tip, y3 = end.x + _WIDTH * (span <= 0), end.y + _HEIGHT / 2 - 9 * (span <= 0)
    direction = 1 if span > 0 else -1
    x3 = tip - 9 * direction
    if span == 0:
        x1 = x2 = x0 + min(30 + abs(y3 - y0) / 4, 110)
    else:
        x1, x2 = x0 + 60 * direction, x3 - 60 * direction
    # An arrow that skips a column bends, so that it is not hidden behind that column's nodes.
    bend = _ROW * 0.7 * (abs(span) > 1)
    y1, y2 = y0 + bend, y3 + bend
    x, y = (x0 + 3 * x1 + 3 * x2 + x3) / 8, (y0 + 3 * y1 + 3 * y2 + y3) / 8
    attributes = f'class="beside" x="{x + 8}" y="{y + 4}"' if span == 0 else f'x="{x}" y="{y - 8}"'
    label = f"<text {attributes}>{format_size(row.bytes)}</text>"
    title = f"{row.sender} to {row.receiver} on {row.network}: {format_size(row.bytes)}"
    return (
        f'<g class="flow net{colour}" id="flow{number}"><title>{text(title)}</title>'
        f'<path d="M{x0},{y0} C{x1},{y1} {x2},{y2} {x3},{y3}" '
        f'stroke-width="{1 + 5 * row.bytes / largest:.1f}"/>'
        f'<polygon points="{tip},{y3} {x3 - direction},{y3 - 6} {x3 - direction},{y3 + 6}"/>'
        f"{label}</g>"
    )


def _clipped(name: str, most: int) -> str:
    return name if len(name) <= most else name[: most - 1] + "\N{HORIZONTAL ELLIPSIS}"
