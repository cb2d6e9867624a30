"""The sampling daemon's main program, which `SamplingProcess` starts.

It runs each sampler on its own thread, and writes these messages to stdout, one on each line:

    ["ready"]                            every sampler has started, or has failed to start
    ["samples", sampler, time, samples]
    ["failed", sampler, error]           it will be called again, unless its constructor failed
    ["finished"]                         the answer to any line on stdin, sent before exiting

It also exits when stdin ends, because that means that the agent has gone.
"""

import json
import math
import os
import pkgutil
import re
import select
import sys
import threading
import time
from typing import NoReturn

from tensorway.telemetry.sampling.sampler import Sample, Sampler

_NAME = re.compile(r"[a-zA-Z][a-zA-Z0-9_]*")


class _SamplingDaemon:
    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._agent_pid = os.getppid()
        self._output_lock = threading.Lock()
        # Keep the real stdout for messages, and send anything that a sampler or a driver prints to
        # stderr.
        self._output = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)

    def run(self, names: list[str]) -> NoReturn:
        threading.Thread(target=self._start, args=(names,), daemon=True).start()
        # A process that the agent forked may keep stdin open after the agent has died, so the
        # parent's pid is watched too.
        while os.getppid() == self._agent_pid:
            if select.select([0], [], [], 0.5)[0]:
                if os.read(0, 64):
                    self._send("finished")
                break
        os._exit(0)  # Exit without cleaning up, because a sampler may be stuck in a driver.

    def _start(self, names: list[str]) -> None:
        created = [threading.Event() for _ in names]
        for name, event in zip(names, created, strict=True):
            threading.Thread(target=self._sample, args=(name, event), daemon=True).start()
        for event in created:
            event.wait()  # The agent kills this process if it is not ready in time.
        self._send("ready")

    def _sample(self, name: str, created: threading.Event) -> None:
        try:
            sampler: Sampler = pkgutil.resolve_name(name)()
        except Exception as error:
            self._send("failed", name, f"{type(error).__name__}: {error}")
            return
        finally:
            created.set()
        failing = False
        while True:
            try:
                samples = [_checked(*sample) for sample in sampler.sample()]
                self._send("samples", name, time.monotonic_ns(), samples)
                failing = False
            except Exception as error:
                if not failing:
                    self._send("failed", name, f"{type(error).__name__}: {error}")
                failing = True
            time.sleep(self._interval)

    def _send(self, *message: object) -> None:
        line = json.dumps(message)
        with self._output_lock:
            try:
                print(line, file=self._output, flush=True)
            except BrokenPipeError:
                os._exit(0)


def _checked(name: str, labels: dict[str, str], value: float) -> Sample:
    """Refuses a bad sample, which would otherwise make all of /metrics or a trace unreadable."""
    for word in (name, *labels):
        if not _NAME.fullmatch(word):
            raise ValueError(f"{word!r} is not a name that Prometheus accepts")
    if not math.isfinite(value):
        raise ValueError(f"{name} is {value}")
    texts = {key: str(text).encode(errors="replace").decode() for key, text in labels.items()}
    return Sample(name, texts, float(value))


if __name__ == "__main__":
    _SamplingDaemon(float(sys.argv[1])).run(sys.argv[2:])
