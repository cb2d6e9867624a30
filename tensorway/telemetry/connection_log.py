"""Records each failed attempt to connect, and passes the record to sinks such as the log.

Agents and backends call `record_failure`. A sink is any function that takes a record. Each sink
runs on its own thread, so a slow or broken one never delays a connection.
"""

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
    retry_count: int = 0  # The number of attempts that failed before this one.
    retry_limit: int | None = None  # None if retries end at a deadline, or never end.
    will_retry: bool = False
    rank: int | None = None  # `rank` and `size` are set only for an NCCL communicator.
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
    """Appends each record to a file in one write, so several processes may share the file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)

    def __call__(self, record: ConnectionFailure) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write(json.dumps(asdict(record)).encode() + b"\n")


class _QueuedSink:
    """Runs one sink on its own thread. Records are dropped while its queue is full."""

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
        """Returns an event that is set once the sink has been given every record queued so far."""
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


_sinks_lock = threading.Lock()
_queued_sinks: list[_QueuedSink] | None = None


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
    """Queues a record for every sink and returns it. It never blocks or raises.

    A caller that gives up should put the last record's `str` into the error that the user sees.
    """
    cause = str(error) or type(error).__name__
    record = ConnectionFailure(
        str(local), str(remote), cause, retry_count, retry_limit, will_retry, rank, size
    )
    if not is_off(SWITCH):
        # RuntimeError means that a sink's thread could not be started.
        with contextlib.suppress(RuntimeError):
            for queued in _current_sinks():
                queued.offer(record)
    return record


def add_sink(sink: Sink) -> Callable[[], None]:
    """Sends this process's records to `sink` too. Returns a function that removes the sink."""
    queued_sinks, queued = _current_sinks(), _QueuedSink(sink)
    queued_sinks.append(queued)

    def remove() -> None:
        queued_sinks.remove(queued)
        queued.close()

    return remove


def flush(timeout: float = 1.0) -> bool:
    """Waits for every sink to take its queued records, and returns whether all did in time."""
    deadline = time.monotonic() + timeout
    marks = [queued.mark() for queued in _queued_sinks or ()]
    return all(mark.wait(max(0.0, deadline - time.monotonic())) for mark in marks)


def _current_sinks() -> list[_QueuedSink]:
    global _queued_sinks
    with _sinks_lock:
        if _queued_sinks is None:
            _queued_sinks = [_QueuedSink(sink) for sink in _configured_sinks()]
            atexit.register(flush)
        return _queued_sinks


def _configured_sinks() -> list[Sink]:
    """Returns the sinks that the environment asks for. An agent's workers inherit the same ones."""
    sinks: list[Sink] = [log_sink]
    if path := os.environ.get(f"{SWITCH}_FILE"):
        sinks.append(JsonLinesSink(path))
    if name := os.environ.get(f"{SWITCH}_SINK"):
        # The function is imported on the sink's own thread, where a failure or a delay does no
        # harm.
        sinks.append(lambda record: pkgutil.resolve_name(name)(record))
    return sinks
