"""The entry point of the `tensorway` command.

It installs the signal handlers before it imports anything slow, so that an early Ctrl-C exits
cleanly too.
"""

import sys
from collections.abc import Sequence

from tensorway.cli.interrupts import Interrupts


def main(argv: Sequence[str] | None = None) -> int:
    with Interrupts() as interrupts:
        from tensorway.cli.dispatch import dispatch

        return dispatch(list(sys.argv[1:] if argv is None else argv), interrupts)
