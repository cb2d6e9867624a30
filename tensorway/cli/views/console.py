"""The console on which commands print."""

import sys

from rich.console import Console


def stdout_console(silent: bool = False) -> Console:
    # Lines are not wrapped in a pipe or a file, so that grep can find a whole sentence.
    return Console(quiet=silent, width=None if sys.stdout.isatty() else 10_000, highlight=False)
