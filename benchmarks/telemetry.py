"""Measures how much counters and tracing slow a copy between two nodes.

Two clusters differ in speed by more than the 2% that we want to see, so one cluster switches among
three modes: counters that do nothing, real counters, and counters with a trace. Small chunks are
the hard case, since each chunk is counted. A trace is encoded after it is recorded, and that is not
timed.
"""

import contextlib
import math
import random
import socket
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tensorway as tw
from benchmarks.support.report import Result, show
from tensorway.client.control import CoordinatorSession
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import Address

BYTES = 32 << 20
REGISTERS = {"default registers": "8MiB", "128 KiB registers": "128KiB"}
MOST_PERCENT = {"counters": 2, "tracing": 10}
SECONDS_A_CASE = 45.0


class _ModeSwitch:
    """Sets the mode of every process that has loaded `telemetry_switch` so far."""

    def __init__(self, listener: socket.socket, stack: contextlib.ExitStack) -> None:
        self._mode = ""
        self._connections = []
        listener.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            while True:
                with listener.accept()[0] as connection:
                    connection.settimeout(60)
                    self._connections.append(stack.enter_context(connection.makefile("rwb", 0)))

    def switch(self, mode: str) -> None:
        counted = traced = 0
        for connection in self._connections:
            connection.write(f"{mode}\n".encode())
            sends, spans = map(int, connection.readline().split())
            counted, traced = counted + sends, traced + spans
        # A send is counted once, but leaves a span for each of its chunks.
        spans_fit = traced >= counted if self._mode == "tracing" else traced == 0
        if self._mode and not (spans_fit and (counted > 0) == (self._mode != "bare")):
            raise RuntimeError(f"{self._mode}: {counted} sends were counted, and {traced} traced")
        self._mode = mode


@contextlib.contextmanager
def _cluster(register: str) -> Iterator[tuple[CoordinatorSession, _ModeSwitch]]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        path = str(folder / "switch")
        listener = stack.enter_context(socket.create_server(path, family=socket.AF_UNIX))
        (folder / "sitecustomize.py").write_text(
            "from benchmarks.support.telemetry_switch import follow_modes\n"
            f"follow_modes({path!r})\n"
        )
        (folder / "cluster.yaml").write_text(
            f"registers: {{count: 4, size: {register}}}\n"
            "nodes: {a: {devices: [cpu:0]}, b: {devices: [cpu:0]}}\n"
        )
        env = {"PYTHONPATH": f"{folder}:{Path(__file__).parents[1]}"}
        cluster = stack.enter_context(tw.LocalCluster(folder / "cluster.yaml", env=env))
        for node in "ab":
            client = stack.enter_context(tw.connect(cluster.socket(node)))
            array = client.empty((BYTES,), np.uint8, device="cpu:0")
            with client.attach(node, {"w": array}).write(version=1):
                array[:] = 1
        control = stack.enter_context(
            CoordinatorSession(Address.parse(cluster.coordinator), Credentials.load())
        )
        yield control, _ModeSwitch(listener, stack)


def _rounds(register: str, seconds: float) -> list[dict[str, float]]:
    """Returns the time of one copy in each mode, for each round. Modes run in random order."""
    rng, rounds = random.Random(0), []
    with _cluster(register) as (control, modes):
        end = time.monotonic() + seconds
        while time.monotonic() < end or len(rounds) < 10:
            rounds.append(taken := {})
            for mode in rng.sample(["bare", *MOST_PERCENT], 3):
                modes.switch(mode)
                # Switching has emptied the processor's caches, so the first copy is not timed.
                control.copy("a", ["b"]).wait(60)
                started = time.perf_counter()
                control.copy("a", ["b"]).wait(60)
                taken[mode] = time.perf_counter() - started
    return rounds


def _loss(measure: str, rounds: list[dict[str, float]], mode: str) -> Result:
    """Reports the median loss, with its 95% confidence interval from the order statistics."""
    losses = sorted(100 * (1 - taken["bare"] / taken[mode]) for taken in rounds)
    low = int(len(losses) / 2 - 0.98 * math.sqrt(len(losses)))
    speed = BYTES / statistics.median(taken["bare"] for taken in rounds) / 1e9
    detail = (
        f"95% within {losses[low]:.1f} to {losses[-1 - low]:.1f}; "
        f"{len(losses)} rounds; {speed:.2f} GB/s bare"
    )
    return Result(measure, statistics.median(losses), "%", None, MOST_PERCENT[mode], detail)


def main(seconds: float = SECONDS_A_CASE) -> list[Result]:
    results = []
    for case, register in REGISTERS.items():
        rounds = _rounds(register, seconds)
        results += [_loss(f"Lost to {mode}, {case}", rounds, mode) for mode in MOST_PERCENT]
    return results


if __name__ == "__main__":
    show(main())
