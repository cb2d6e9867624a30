"""The status lines, spinners and progress bars of `submit`, `plan` and `probe`."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn
from rich.text import Text

from tensorway.cli.views.console import stdout_console
from tensorway.telemetry.text import printable

UpdateBar = Callable[[int, str], None]


class JobView:
    """Prints only warnings if `silent`, which commands set when stdout is reserved for JSON."""

    def __init__(self, silent: bool) -> None:
        self.console = stdout_console(silent)
        self.warnings: list[str] = []

    def warn(self, warnings: Iterable[str]) -> None:
        """Prints each warning once, to stderr, and adds it to `warnings` for the JSON report."""
        for warning in warnings:
            if warning not in self.warnings:
                self.warnings.append(warning)
                print(f"tensorway: warning: {printable(warning)}", file=sys.stderr)

    def line(self, label: str, text: str, style: str = "") -> None:
        self.console.print(Text.assemble((f"{label:<9} ", "bold"), (printable(text), style)))

    def revisions(self, resolved: Mapping[str, str]) -> None:
        for path, pinned in resolved.items():
            self.line("Revision", f"{path} is {pinned}")

    @contextmanager
    def busy(self, doing: str) -> Iterator[None]:
        if self.console.is_interactive and not self.console.quiet:
            with self.console.status(Text(printable(doing))):
                yield
        else:
            yield

    @contextmanager
    def bar(self, label: str, total: int) -> Iterator[UpdateBar]:
        """Shows a progress bar, and yields a function that takes the bytes written and a note."""
        progress = Progress(
            TextColumn("{task.description:<9}", style="bold"),
            BarColumn(30),
            DownloadColumn(binary_units=True),
            TextColumn("{task.fields[note]}"),
            console=self.console,
            auto_refresh=False,
            disable=self.console.quiet,
        )
        task = progress.add_task(label, total=total, note="")

        def show(written: int, note: str) -> None:
            progress.update(task, completed=written, note=note, refresh=True)

        with progress:
            yield show
