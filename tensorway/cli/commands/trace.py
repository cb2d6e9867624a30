"""`tensorway trace` records every daemon and worker at the same time, into one file."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from tensorway.cli import options
from tensorway.core.errors import InputError, TensorwayError
from tensorway.telemetry.chrome import DaemonRecording, encode_trace, notes
from tensorway.telemetry.recording import Recording, check_duration
from tensorway.telemetry.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_coordinator(parser)
    parser.add_argument(
        "--duration-ms",
        type=options.count,
        default=2000,
        metavar="N",
        help="how long to record (default: %(default)s)",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("trace.json"),
        metavar="FILE",
        help="the Chrome trace to write (default: %(default)s)",
    )
    options.add_access(parser)


def run(args: argparse.Namespace) -> int:
    check_duration(args.duration_ms, "--duration-ms")
    with _replacing(args.output) as file:
        with options.connect(args) as control:
            sources = [
                DaemonRecording(trace.label, Recording.decode(trace.data), trace.clock_offset_ns)
                for trace in control.trace(args.duration_ms)
            ]
        file.writelines(encode_trace(sources))
    for source in sources:
        for note in notes(source):
            print(printable(f"tensorway: {source.label}: {note}"), file=sys.stderr)
    spans = sum(len(source.recording.spans) for source in sources)
    summary = f"Wrote {spans:,} spans of {len(sources)} daemons to {args.output}."
    print(printable(summary), "Open it at https://ui.perfetto.dev")
    return 0


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[TextIO]:
    """Yields a temporary file, which replaces `path` only if the block succeeds.

    A bad path is refused on entry, before anything is recorded.
    """
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"cannot write {path}: it is not an ordinary file")
        partial = target.with_name(f".trace-{os.getpid()}.partial")
        file = partial.open("w")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    try:
        with file:
            yield file
        partial.replace(target)
    except TensorwayError:
        raise  # WaitTimeoutError is also an OSError, and must not be reported as a failed write.
    except OSError as error:
        raise TensorwayError(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)
