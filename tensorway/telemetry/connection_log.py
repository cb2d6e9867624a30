"""One record for each failed attempt to connect, passed to sinks off the connecting thread."""

import atexit
import contextlib
import json
import logging
import os
import pkgutil
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tensorway.telemetry.switches import is_off
from tensorway.telemetry.text import printable

SWITCH = "TENSORWAY_CONNECTION_LOG"
MAX_QUEUED_RECORDS = 1024

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ConnectionFailure:
    local: str
    remote: str
    error: str
    retry_count: int = 0  # attempts that failed before this one
    retry_limit: int | None = None  # None where a deadline ends the retries, or nothing does
    will_retry: bool = False
    rank: int | None = None  # in a communicator, with its size
    size: int | None = None
    time: float = field(default_factory=time.time)

    def __str__(self) -> str:
        attempt = f"attempt {self.retry_count + 1}"
        if self.retry_limit is not None:
            attempt += f" of {self.retry_limit + 1}"
        details = [attempt, "will retry" if self.will_retry else "gave up"]
        if self.rank is not None:
            details.insert(0, f"rank {self.rank} of {self.size}")
        return printable(
            f"{self.local} could not connect to {self.remote}: {self.error} ({', '.join(details)})"
        )


Sink = Callable[[ConnectionFailure], None]


def log_sink(record: ConnectionFailure) -> None:
    fields = asdict(record)
    del fields["time"]
    log.warning("connection failed", extra=fields)


class JsonLinesSink:
    """Appends to a file, which several processes may share."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)

    def __call__(self, record: ConnectionFailure) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write(json.dumps(asdict(record)).encode() + b"\n")


class _Outlet:
    """A sink with its own queue and thread, so that it holds up no connection and no other sink."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._queue: queue.Queue[ConnectionFailure | threading.Event | None] = queue.Queue()
        self._dropped = 0
        threading.Thread(target=self._deliver, name="connection-log", daemon=True).start()

    def offer(self, record: ConnectionFailure) -> None:
        if self._queue.qsize() < MAX_QUEUED_RECORDS:
            self._queue.put(record)
        else:
            self._dropped += 1

    def mark(self) -> threading.Event:
        """Set once all that was offered so far has been delivered."""
        self._queue.put(reached := threading.Event())
        return reached

    def close(self) -> None:
        self._queue.put(None)

    def _deliver(self) -> None:
        failing = False
        while (item := self._queue.get()) is not None:
            if isinstance(item, threading.Event):
                item.set()
                continue
            try:
                self._sink(item)
                failing = False
            except Exception as error:
                if not failing:
                    log.warning("a sink of the connection log failed: %r", error)
                failing = True
            if self._dropped:
                dropped, self._dropped = self._dropped, 0
                log.warning("a slow sink of the connection log missed %d records", dropped)


_changing = threading.Lock()
_outlets: list[_Outlet] | None = None


def record_failure(
    local: object,
    remote: object,
    error: object,
    *,
    retry_count: int = 0,
    retry_limit: int | None = None,
    will_retry: bool = False,
    rank: int | None = None,
    size: int | None = None,
) -> ConnectionFailure:
    """Never blocks or raises. Put the last record's `str` into the error that the user sees."""
    cause = str(error) or type(error).__name__
    record = ConnectionFailure(
        str(local), str(remote), cause, retry_count, retry_limit, will_retry, rank, size
    )
    if not is_off(SWITCH):
        with contextlib.suppress(RuntimeError):  # no thread can be started
            for outlet in _current_outlets():
                outlet.offer(record)
    return record


def add_sink(sink: Sink) -> Callable[[], None]:
    """Send this process's records to `sink` too. The result takes it away again."""
    outlets, outlet = _current_outlets(), _Outlet(sink)
    outlets.append(outlet)

    def remove() -> None:
        outlets.remove(outlet)
        outlet.close()

    return remove


def flush(timeout: float = 1.0) -> bool:
    """Whether every sink caught up in time."""
    deadline = time.monotonic() + timeout
    marks = [outlet.mark() for outlet in _outlets or ()]
    return all(mark.wait(max(0.0, deadline - time.monotonic())) for mark in marks)


def _current_outlets() -> list[_Outlet]:
    global _outlets
    with _changing:
        if _outlets is None:
            _outlets = [_Outlet(sink) for sink in _configured_sinks()]
            atexit.register(flush)
        return _outlets


def _configured_sinks() -> list[Sink]:
    """From the environment, which reaches an agent's workers too."""
    sinks: list[Sink] = [log_sink]
    if path := os.environ.get(f"{SWITCH}_FILE"):
        sinks.append(JsonLinesSink(path))
    if name := os.environ.get(f"{SWITCH}_SINK"):
        # Imported on the sink's own thread, where a failure or a delay does no harm.
        sinks.append(lambda record: pkgutil.resolve_name(name)(record))
    return sinks
