"""Holds the results of `compare`, and draws them. The chart has its own background, to suit any
page.
"""

import os
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

LIMIT, OURS = "Machine's limit", "Tensorway"

_PANEL, _LABELS, _BARS, _ROW, _MARGIN, _HEADING = 460, 156, 165, 23, 22, 50
_STYLE = """
text { font: 12.5px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; }
.page { fill: #fff; stroke: #d1d9e0; } text { fill: #1f2328; } .note { fill: #59636e; }
.title { font-size: 15px; } .title, text.ours { font-weight: 600; }
rect.peer { fill: #9aa4af; } rect.ours { fill: #0969da; }
rect.limit { fill: none; stroke: #59636e; }
@media (prefers-color-scheme: dark) {
  .page { fill: #0d1117; stroke: #3d444d; } text { fill: #e6edf3; } .note { fill: #9198a1; }
  rect.peer { fill: #656c76; } rect.ours { fill: #4493f8; } rect.limit { stroke: #9198a1; }
}
"""


class Entry(NamedTuple):
    name: str
    # The seconds that each set-up took. It is empty if this one cannot run.
    times: dict[str, float]
    problem: str = ""

    @property
    def seconds(self) -> float:
        return min(self.times.values(), default=float("inf"))


class Panel(NamedTuple):
    title: str  # "Name: what is moved"
    entries: Sequence[Entry]

    @property
    def name(self) -> str:
        return self.title.partition(": ")[0]

    @property
    def ours(self) -> float | None:
        return next((x.seconds for x in self.entries if x.name == OURS and x.times), None)

    def ranked(self) -> list[Entry]:
        return sorted(self.entries, key=lambda entry: (entry.name != LIMIT, entry.seconds))

    def ratio(self, entry: Entry) -> str:
        return f"{entry.seconds / self.ours:.2f}x" if self.ours and entry.name != OURS else ""


def draw(panels: Sequence[Panel]) -> str:
    tall = _HEADING + _ROW * max(len(panel.entries) for panel in panels) + 16
    width, height = 2 * (_PANEL + _MARGIN), _MARGIN + tall * -(-len(panels) // 2) + 42
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
        ' role="img"><title>Time of one copy: Tensorway and its peers</title>',
        f"<style>{_STYLE}</style>",
        f'<rect class="page" x=".5" y=".5" width="{width - 1}" height="{height - 1}" rx="6"/>',
    ]
    for number, panel in enumerate(panels):
        x, y = _MARGIN + number % 2 * _PANEL, _MARGIN + number // 2 * tall
        parts += [f'<g transform="translate({x} {y})">', *_panel(panel), "</g>"]
    notes = (
        "Time of one copy, and its ratio to Tensorway's. Shorter is better. Each peer is at its"
        " best set-up; * is a relay chain written by hand.",
        f"Host memory on one machine of {len(os.sched_getaffinity(0))} cores, with no GPU or RDMA."
        " Nodes talk over loopback, or over shaped links in the fan-out.",
    )
    parts += [_text(_MARGIN, height - 36 + 18 * n, note, "note") for n, note in enumerate(notes)]
    return "\n".join([*parts, "</svg>\n"])


def _panel(panel: Panel) -> Iterator[str]:
    yield _text(0, 14, panel.name, "title")
    yield _text(0, 33, panel.title.partition(": ")[2], "note")
    longest = max((entry.seconds for entry in panel.entries if entry.times), default=1)
    for row, entry in enumerate(panel.ranked()):
        y, kind = _HEADING + row * _ROW, {LIMIT: "limit", OURS: "ours"}.get(entry.name, "peer")
        if not entry.times:
            yield _text(0, y + 12, entry.name, "note")
            yield _text(_LABELS, y + 12, "cannot run this case", "note")
            continue
        chain = "chain" in min(entry.times, key=entry.times.__getitem__)
        length = max(_BARS * entry.seconds / longest, 1.5)
        label = f"{entry.seconds * 1e3:,.0f} ms"
        ratio = f" · {panel.ratio(entry)}" if panel.ratio(entry) else ""
        yield _text(0, y + 12, entry.name + "*" * chain, kind)
        yield f'<rect class="{kind}" x="{_LABELS}" y="{y}" width="{length:.1f}" height="15"/>'
        yield _text(_LABELS + length + 6, y + 12, label + ratio, kind)


def _text(x: float, y: float, text: str, kind: str) -> str:
    return f'<text class="{kind}" x="{x:.0f}" y="{y:.0f}">{escape(text)}</text>'
