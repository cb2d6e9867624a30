"""`tensorway status` shows the nodes, sets and transfers, once or continuously."""

import argparse
import contextlib
import json
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from rich.console import Console, RenderableType
from rich.live import Live

from tensorway.cli import options
from tensorway.cli.views.console import stdout_console
from tensorway.cli.views.status import Status, render, render_error
from tensorway.core.errors import InputError, TensorwayError

if TYPE_CHECKING:
    from tensorway.client.control import CoordinatorSession

# Speed is measured over this long. Progress arrives with heartbeats, four times a second.
_SPEED_SECONDS = 1.0
_SHORTEST_INTERVAL = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_coordinator(parser)
    form = parser.add_mutually_exclusive_group()
    options.add_json(form)
    form.add_argument("--watch", action="store_true", help="keep it up to date, until Ctrl-C")
    options.add_seconds(parser, "--interval", 1.0, "the pause between updates of --watch")
    options.add_access(parser)


def run(args: argparse.Namespace) -> int:
    if args.interval < _SHORTEST_INTERVAL:
        raise InputError(f"--interval is at least {_SHORTEST_INTERVAL} seconds")
    if args.watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(args)
        return 0
    with options.connect(args) as control:
        if args.json:
            print(json.dumps(control.status()))
        else:
            stdout_console().print(_one_view(control))
    return 0


def _one_view(control: "CoordinatorSession") -> RenderableType:
    status = control.status()
    if not any(transfer["state"] == "running" for transfer in status["transfers"]):
        return render(status, None)
    # Take a second reading to get the current speed. An average since the request would include the
    # wait for a version, and would hide a stall.
    time.sleep(_SPEED_SECONDS)
    return render(control.status(), status)


def _watch(args: argparse.Namespace) -> None:
    """Shows the status until Ctrl-C, and reconnects if the coordinator restarts.

    It fails only if the coordinator cannot be reached the first time.
    """
    reached = False
    with _screen(stdout_console()) as show:
        while True:
            before: Status | None = None
            try:
                with options.connect(args) as control:
                    while True:
                        status, reached = control.status(), True
                        show(render(status, before, live=True))
                        before = status
                        time.sleep(args.interval)
            except TensorwayError as error:
                if not reached:
                    raise
                show(render_error(error))
                time.sleep(args.interval)


@contextlib.contextmanager
def _screen(console: Console) -> Iterator[Callable[[RenderableType], None]]:
    """Yields a function that shows a view.

    In a terminal each view replaces the last. In a file or a pipe they follow one another.
    """
    if console.is_interactive:
        with Live(console=console, auto_refresh=False) as live:
            yield lambda view: live.update(view, refresh=True)
    else:
        yield lambda view: console.print(time.strftime("--- %H:%M:%S"), view, sep="\n")
