"""Where commands draw."""

import sys

from rich.console import Console


def stdout_console(silent: bool = False) -> Console:
    # A pipe has no width, and a sentence that is wrapped cannot be searched for.
    return Console(quiet=silent, width=None if sys.stdout.isatty() else 10_000, highlight=False)
