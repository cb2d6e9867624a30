"""The samplers of the machine's network interfaces, CPUs and memory."""

import contextlib
import os
import time
from collections.abc import Iterator

import psutil

from tensorway.core.system.cgroups import available_memory
from tensorway.telemetry.sampling.sampler import Rates, Sample

# Finding the agent's children reads all of /proc, so it is done at most this often.
_SEARCH_SECONDS = 2.0


class NetSampler:
    def __init__(self) -> None:
        self._rates = Rates()

    def sample(self) -> list[Sample]:
        return self._rates.per_second(self._totals())

    def _totals(self) -> Iterator[Sample]:
        for interface, io in psutil.net_io_counters(pernic=True).items():
            labels = {"interface": interface}
            yield Sample("net_sent_bytes_per_second", labels, io.bytes_sent)
            yield Sample("net_received_bytes_per_second", labels, io.bytes_recv)
            yield Sample("net_dropped_packets_per_second", labels, io.dropin + io.dropout)


class CpuSampler:
    """Measures CPU and memory use of the whole machine, of the agent, and of each worker."""

    def __init__(self) -> None:
        self._agent = psutil.Process(os.getppid())
        self._workers: list[psutil.Process] = []
        self._search_at = 0.0
        self._rates = Rates()
        # Each call measures the time since the previous one, so this one sets the start.
        psutil.cpu_percent()

    def sample(self) -> Iterator[Sample]:
        yield Sample("cpu_busy_ratio", {}, psutil.cpu_percent() / 100)
        yield Sample("memory_available_bytes", {}, available_memory().nbytes)
        seconds = []
        for process in self._processes():
            role = "agent" if process is self._agent else "worker"
            labels = {"role": role, "pid": str(process.pid)}
            with contextlib.suppress(psutil.Error):
                times, resident = process.cpu_times(), process.memory_info().rss
                seconds.append(Sample("process_cpu_cores", labels, times.user + times.system))
                yield Sample("process_resident_bytes", labels, resident)
        yield from self._rates.per_second(seconds)

    def _processes(self) -> list[psutil.Process]:
        if time.monotonic() >= self._search_at:
            self._workers = [child for child in self._agent.children() if child.pid != os.getpid()]
            self._search_at = time.monotonic() + _SEARCH_SECONDS
        return [self._agent, *self._workers]
