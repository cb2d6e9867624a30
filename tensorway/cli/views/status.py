"""Draws the tables of `tensorway status`. Every cell is a `Text`, so no name is read as markup."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from tensorway.core.release import FIRST_RELEASE
from tensorway.core.units import format_seconds, format_size, format_speed
from tensorway.telemetry.text import printable

Status = dict[str, Any]

_ENDED = ("done", "failed", "cancelled")
_ENDED_SHOWN = 10
_NAMES_SHOWN = 8
_STYLES = {
    "ready": "green",
    "valid": "green",
    "done": "green",
    "running": "cyan",
    "waiting": "yellow",
    "parked": "yellow",
    "invalid": "yellow",
    "lost": "bold red",
    "failed": "bold red",
}


def render(status: Status, before: Status | None, live: bool = False) -> RenderableType:
    """Draws one status. `before` is an earlier one, which gives the speed of running transfers.

    The transfers must stay visible when the tables are taller than the screen. So they come last in
    text that scrolls, and first if the view is `live`, which cuts off the bottom.
    """
    transfers = _shown_transfers(status["transfers"])[:: -1 if live else 1]
    earlier = {transfer["id"]: transfer for transfer in before["transfers"]} if before else {}
    nodes = _table(
        ("Node", "State", "Devices", "Registers", "Networks", "Release"),
        [_node_row(node) for node in status["nodes"]],
    )
    sets = _table(
        ("Set", "State", "Version", "Origin", "Ranks", "Size", "Devices"),
        [_set_row(tensor_set) for tensor_set in status["sets"]],
    )
    progress = _table(
        ("Transfer", "State", "From", "To", "Version", "Progress", "Speed", "Time"),
        [_transfer_row(transfer, earlier.get(transfer["id"])) for transfer in transfers],
    )
    nodes = Group(nodes, *map(_slow_link, status.get("slow_links", ())))
    sections = [nodes, sets, Group(progress, *_explanations(transfers))]
    if grants := status.get("grants"):
        headings = "Grant", "From", "To", "Copies", "Failed", "Pending", "Written"
        sections.insert(2, _table(headings, [_grant_row(grant) for grant in grants]))
    sections = sections[:: -1 if live else 1]
    cache = "Plan cache: {hits:,} hits, {misses:,} misses".format_map(status["plan_cache"])
    # A coordinator of the first release reports no releases: neither its own nor its agents'.
    release = status.get("coordinator", {}).get("release", FIRST_RELEASE.number)
    footer = (Text(line, "dim") for line in (printable(f"Coordinator: release {release}"), cache))
    return Group(*(Group(section, Text()) for section in sections), *footer)


def render_error(error: Exception) -> RenderableType:
    return Text(printable(f"{error}; trying again"), "red")


def _table(headings: tuple[str, ...], rows: list[list[object]]) -> RenderableType:
    if not rows:
        return Text(f"No {headings[0].lower()}s", "dim")
    columns = (Column(heading, overflow="fold") for heading in headings)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        cells = [Text("-" if cell in (None, "") else printable(cell)) for cell in row]
        cells[1].stylize(_STYLES.get(cells[1].plain, ""))
        table.add_row(*cells)
    return table


def _node_row(node: Status) -> list[object]:
    devices = node["devices"]
    registers = _names([_registers(device["registers"]) for device in devices])
    names = _names([device["name"] for device in devices])
    networks = _names(list(node["networks"]))
    return [node["name"], node["state"], names, registers, networks, node.get("release")]


def _slow_link(link: Status) -> Text:
    speeds = f"{format_speed(link['speed'])} of {format_speed(link['declared'])}"
    return Text(printable(f"Slow link: {link['link']} carries {speeds}"), "yellow")


def _registers(sizes: list[int]) -> str:
    kinds = [f"{count} x {format_size(size)}" for size, count in Counter(sizes).items()]
    return " + ".join(kinds) or "none"


def _set_row(tensor_set: Status) -> list[object]:
    state = "valid" if tensor_set["valid"] else "invalid"
    return [
        tensor_set["name"],
        state if tensor_set["versioned"] else "unversioned",
        tensor_set["version"],
        tensor_set["origin"],
        f"{tensor_set['ranks']} of {tensor_set['world_size']}",
        format_size(tensor_set["bytes"]),
        _names(tensor_set["devices"]),
    ]


def _grant_row(grant: Status) -> list[object]:
    counts = (f"{grant[name]:,}" for name in ("done", "failed", "pending"))
    return [
        grant["id"],
        grant["source"],
        grant["destination"],
        *counts,
        format_size(grant["bytes"]),
    ]


def _shown_transfers(transfers: list[Status]) -> list[Status]:
    """Returns the last few transfers that ended, and all that are still in progress."""
    ended = [transfer for transfer in transfers if transfer["state"] in _ENDED]
    active = [transfer for transfer in transfers if transfer["state"] not in _ENDED]
    return ended[-_ENDED_SHOWN:] + active


def _transfer_row(transfer: Status, earlier: Status | None) -> list[object]:
    total, written = transfer["bytes"], transfer["written"]
    return [
        transfer["id"],
        transfer["state"],
        transfer["source"],
        _names(transfer["destinations"]),
        transfer["version"],
        f"{100 * written // total}% of {format_size(total)}" if total else None,
        _speed(transfer, earlier),
        format_seconds(transfer["seconds"]),
    ]


def _speed(transfer: Status, earlier: Status | None) -> str | None:
    written, seconds = transfer["written"], transfer["seconds"]
    if transfer["state"] == "running" and earlier is not None:
        written, seconds = written - earlier["written"], seconds - earlier["seconds"]
    elif transfer["state"] != "done":
        return None
    # A new attempt counts its bytes from zero again, so the difference can be negative.
    return format_speed(max(written, 0) / seconds) if seconds > 0 else None


def _explanations(transfers: list[Status]) -> Iterator[Text]:
    for transfer in transfers:
        if transfer["waiting_for"]:
            yield Text(printable(f"Transfer {transfer['id']}: {transfer['waiting_for']}"), "yellow")
        if transfer["error"] and transfer["state"] != "cancelled":
            yield Text(printable(f"Transfer {transfer['id']}: {transfer['error']}"), "red")


def _names(names: list[str]) -> str:
    distinct = list(dict.fromkeys(names))
    shown, more = ", ".join(distinct[:_NAMES_SHOWN]), len(distinct) - _NAMES_SHOWN
    return f"{shown} and {more} more" if more > 0 else shown
