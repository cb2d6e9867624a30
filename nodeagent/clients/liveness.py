"""Decides whether a silent client is frozen or only busy."""

import psutil

from tensorway.core.deadlines import Deadlines


class Liveness:
    """`ClientConnection` calls `should_ping` and `is_frozen` once per heartbeat.

    A client in a long call that holds the GIL cannot answer pings, but it uses CPU time. A frozen
    client neither answers nor uses CPU time. If the agent cannot see the client's process, a client
    that stays silent counts as frozen.
    """

    def __init__(self, pid: int, deadlines: Deadlines) -> None:
        self._pid, self._deadlines = pid, deadlines
        self._answered = True
        self._idle_heartbeats = 0
        self._cpu_seconds: float | None = None

    def heard(self) -> None:
        self._answered, self._idle_heartbeats = True, 0

    def should_ping(self) -> bool:
        """True only if the last ping was answered, so that pings do not pile up."""
        answered, self._answered = self._answered, False
        if not answered:
            before, self._cpu_seconds = self._cpu_seconds, self._used_seconds()
            self._idle_heartbeats = self._idle_heartbeats + 1 if before == self._cpu_seconds else 0
        return answered

    def is_frozen(self) -> bool:
        return self._idle_heartbeats * self._deadlines.heartbeat > self._deadlines.silence

    def _used_seconds(self) -> float | None:
        try:
            return sum(psutil.Process(self._pid).cpu_times()[:2]) if self._pid else None
        except psutil.Error:
            return None
