"""The daemon's own side. It writes one JSON array a line:

    ["ready"]                            once every sampler has started, or failed to
    ["samples", sampler, time, samples]
    ["failed", sampler, error]           it is tried again, unless it could not even be made
    ["finished"]                         in answer to any line on its input

The end of its input means that the agent has gone, and it exits.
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


class _Daemon:
    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._agent = os.getppid()
        self._saying = threading.Lock()
        # What a sampler or a driver prints must not be taken for a message.
        self._output = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)

    def run(self, names: list[str]) -> NoReturn:
        threading.Thread(target=self._start, args=(names,), daemon=True).start()
        # A process that the agent forked may keep the pipe open after the agent has died.
        while os.getppid() == self._agent:
            if select.select([0], [], [], 0.5)[0]:
                if os.read(0, 64):
                    self._say("finished")
                break
        os._exit(0)  # a sampler may be stuck in a driver

    def _start(self, names: list[str]) -> None:
        made = [threading.Event() for _ in names]
        for name, event in zip(names, made, strict=True):
            threading.Thread(target=self._sample, args=(name, event), daemon=True).start()
        for event in made:
            event.wait()  # the agent holds the deadline
        self._say("ready")

    def _sample(self, name: str, made: threading.Event) -> None:
        try:
            sampler: Sampler = pkgutil.resolve_name(name)()
        except Exception as error:
            self._say("failed", name, f"{type(error).__name__}: {error}")
            return
        finally:
            made.set()
        failing = False
        while True:
            try:
                samples = [_checked(*sample) for sample in sampler.sample()]
                self._say("samples", name, time.monotonic_ns(), samples)
                failing = False
            except Exception as error:
                if not failing:
                    self._say("failed", name, f"{type(error).__name__}: {error}")
                failing = True
            time.sleep(self._interval)

    def _say(self, *message: object) -> None:
        line = json.dumps(message)
        with self._saying:
            try:
                print(line, file=self._output, flush=True)
            except BrokenPipeError:
                os._exit(0)


def _checked(name: str, labels: dict[str, str], value: float) -> Sample:
    """One bad sample would make the whole of /metrics, or a trace, unreadable."""
    for word in (name, *labels):
        if not _NAME.fullmatch(word):
            raise ValueError(f"{word!r} is not a name that Prometheus accepts")
    if not math.isfinite(value):
        raise ValueError(f"{name} is {value}")
    texts = {key: str(text).encode(errors="replace").decode() for key, text in labels.items()}
    return Sample(name, texts, float(value))


if __name__ == "__main__":
    _Daemon(float(sys.argv[1])).run(sys.argv[2:])
