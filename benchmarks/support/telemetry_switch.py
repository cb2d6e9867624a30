"""Lets the `telemetry` benchmark switch counters and tracing in a running process."""

import contextlib
import json
import socket
import threading

from tensorway.telemetry import counters, tracing

_COUNTING = {name: getattr(counters.WaitCounter, name) for name in ("waiting", "begin", "end")}
_NOTHING = contextlib.nullcontext()
_NOT_COUNTING = {"waiting": lambda _: _NOTHING, "begin": lambda _: 0, "end": lambda _, __: None}


def follow_modes(path: str) -> None:
    """Reads one mode a line from the socket: bare, counters or tracing.

    Each answer gives the number of sends that were counted, and traced, in the previous mode.
    """
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)
    threading.Thread(target=_serve, args=(connection,), daemon=True).start()


def _serve(connection: socket.socket) -> None:
    counted = 0
    with contextlib.suppress(OSError):
        for line in connection.makefile():
            mode = line.strip()
            spans = json.loads(tracing.stop_recording())["spans"]
            before, counted = counted, counters.wait_counter("link.send").values()["total_calls"]
            for name, method in (_NOT_COUNTING if mode == "bare" else _COUNTING).items():
                setattr(counters.WaitCounter, name, method)
            if mode == "tracing":
                tracing.start_recording()
            traced = sum(name == "send" for name, *_ in spans)
            connection.sendall(f"{counted - before} {traced}\n".encode())
