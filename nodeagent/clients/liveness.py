"""Tells a frozen client from a busy one."""

import psutil

from tensorway.core.deadlines import Deadlines


class Liveness:
    """Asked once a heartbeat.

    A long call that holds the GIL keeps a client from answering, but uses the processor. A frozen
    client does neither. Where its process cannot be seen, silence alone has to decide.
    """

    def __init__(self, pid: int, deadlines: Deadlines) -> None:
        self._pid, self._deadlines = pid, deadlines
        self._answered = True
        self._still_beats = 0
        self._cpu_seconds: float | None = None

    def heard(self) -> None:
        self._answered, self._still_beats = True, 0

    def should_ping(self) -> bool:
        """Only one ping is ever out, so that they do not pile up."""
        answered, self._answered = self._answered, False
        if not answered:
            before, self._cpu_seconds = self._cpu_seconds, self._used_seconds()
            self._still_beats = self._still_beats + 1 if before == self._cpu_seconds else 0
        return answered

    def is_frozen(self) -> bool:
        return self._still_beats * self._deadlines.heartbeat > self._deadlines.silence

    def _used_seconds(self) -> float | None:
        try:
            return sum(psutil.Process(self._pid).cpu_times()[:2]) if self._pid else None
        except psutil.Error:
            return None
