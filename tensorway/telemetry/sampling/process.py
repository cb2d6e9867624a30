"""Starts the sampling daemon from the agent, and collects its samples.

`Instruments` reads them for /metrics and for traces. If the daemon hangs or dies, the agent logs it
and keeps running.
"""

import contextlib
import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from tensorway.telemetry.recording import Point, Recording
from tensorway.telemetry.sampling.sampler import Sample

MAX_POINTS = 100_000
READY_SECONDS = 30.0
FINISH_SECONDS = 1.0

log = logging.getLogger(__name__)


class SamplingProcess:
    def __init__(self, samplers: Sequence[str], interval: float) -> None:
        self.ready = False
        self._max_age_ns = int((3 * interval + 5) * 1e9)
        self._latest: dict[str, tuple[int, list[Sample]]] = {}
        self._lock = threading.Lock()
        self._recording: Recording | None = None
        self._finished = False
        module = f"{__package__}.daemon"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(interval), *samplers],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={name: value for name, value in os.environ.items() if name != "TENSORWAY_TOKEN"},
            # Ctrl-C must reach only the agent, which then stops the daemon.
            start_new_session=True,
        )
        self._ready_timer = threading.Timer(READY_SECONDS, self._kill_unready)
        self._ready_timer.daemon = True
        self._ready_timer.start()
        self._reader = threading.Thread(target=self._read, name="samples", daemon=True)
        self._reader.start()

    def latest(self) -> list[Sample]:
        """Returns each sampler's latest samples, unless they are too old to count as current."""
        oldest = time.monotonic_ns() - self._max_age_ns
        batches = self._latest.copy().values()
        return [sample for time_ns, batch in batches if time_ns >= oldest for sample in batch]

    @contextlib.contextmanager
    def recording_into(self, recording: Recording) -> Iterator[None]:
        """Adds the latest samples, and all that arrive during the block, to `recording`."""
        with self._lock:
            self._recording = recording
        self._record(recording.start_ns, self.latest())
        try:
            yield
        finally:
            with self._lock:
                self._recording = None
            if not self.ready:
                recording.notes.append("the sampling daemon is not running")

    def close(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError), self._process.stdin as to_daemon:
            to_daemon.write(b"finish\n")
        self._reader.join(FINISH_SECONDS)
        if self._reader.is_alive():
            self._process.kill()
            self._reader.join(FINISH_SECONDS)

    def _kill_unready(self) -> None:
        log.warning("the sampling daemon was not ready within %g s", READY_SECONDS)
        self._process.kill()

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                # The daemon may have died in the middle of a line.
                with contextlib.suppress(ValueError):
                    self._handle_message(json.loads(line))
        self._ready_timer.cancel()
        was_ready, self.ready = self.ready, False
        self._latest.clear()
        fields = {"exit_status": self._process.wait()}
        if self._finished:
            log.info("the sampling daemon has finished")
        else:
            when = "" if was_ready else " before it was ready"
            log.warning("the sampling daemon died%s; going on without it", when, extra=fields)

    def _handle_message(self, message: list[Any]) -> None:
        match message:
            case ["samples", sampler, time_ns, rows]:
                samples = list(map(Sample._make, rows))
                self._latest[sampler] = time_ns, samples
                self._record(time_ns, samples)
            case ["ready"]:
                self._ready_timer.cancel()
                self.ready = True
                log.info("the sampling daemon is ready", extra={"pid": self._process.pid})
            case ["failed", sampler, error]:
                self._latest.pop(sampler, None)
                log.warning("a sampler failed", extra={"sampler": sampler, "error": error})
            case ["finished"]:
                self._finished = True

    def _record(self, time_ns: int, samples: list[Sample]) -> None:
        with self._lock:
            if (recording := self._recording) is None:
                return
            kept = samples[: MAX_POINTS - len(recording.points)]
            recording.dropped += len(samples) - len(kept)
            for name, labels, value in kept:
                recording.points.append(Point(" ".join([name, *labels.values()]), time_ns, value))
