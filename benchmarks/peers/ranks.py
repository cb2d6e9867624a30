"""Runs a peer's ranks as processes on their hosts, and times and checks each of its set-ups."""

import contextlib
import ctypes
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from benchmarks.peers.cases import PagesCase, WeightsCase

ANSWER_SECONDS = 180
_TIMED_SECONDS, _MOST_ITERATIONS = 1.5, 15


class CannotRunError(Exception):
    """The message says why, and is shown in the table."""


class Host(NamedTuple):
    name: str
    namespace: str | None = None
    address: str = "127.0.0.1"
    interface: str = "lo"


@dataclass
class Scenario:
    title: str
    case: WeightsCase | PagesCase
    hosts: list[Host]  # one for each rank

    @property
    def one_node(self) -> bool:
        return len(set(self.hosts)) == 1


class Implementation(Protocol):
    setups: Sequence[str]

    def clear(self) -> None: ...

    def run(self, setup: str, iteration: int) -> None: ...

    def is_correct(self, iteration: int) -> bool: ...


def best_times(implementation: Implementation, link_bound: bool) -> dict[str, float]:
    """Returns each set-up's best time. The first and last copy start from zeros and are checked."""
    best, iterations = {}, iter(range(1, 1 << 30))

    def timed(setup: str, check: bool = False) -> float:
        iteration = next(iterations)
        if check:
            implementation.clear()
        started = time.perf_counter()
        implementation.run(setup, iteration)
        seconds = time.perf_counter() - started
        if check and not implementation.is_correct(iteration):
            raise CannotRunError(f"wrong bytes arrived ({setup})")
        return seconds

    for setup in implementation.setups:
        times = [timed(setup, check=True)]
        # Warming up changes nothing where a slow link sets the time.
        if not (link_bound and times[0] > 2 * _TIMED_SECONDS):
            while sum(times[1:], min(times)) < _TIMED_SECONDS and len(times) < _MOST_ITERATIONS:
                times.append(timed(setup))
            times.append(timed(setup, check=True))
        best[setup] = min(times)
    return best


class PeerRank:
    """One process of a peer. `setups` maps a set-up's name to a function that makes one copy."""

    setups: Mapping[str, Callable[[int], None]]

    def __init__(self, scenario: Scenario, rank: int, folder: Path) -> None:
        self.scenario, self.case, self.rank, self.folder = scenario, scenario.case, rank, folder
        self.host, self.is_source = scenario.hosts[rank], scenario.case.is_source(rank)
        self.peers = self.case.peers(rank)
        # A library registers this one block. It holds the rank's data, then a staging buffer for
        # each peer.
        staged = () if self.case.replicas else self.peers
        spans = {peer: self.staging_span(rank, peer) for peer in staged}
        self.block = self.case.allocate(rank, sum(s.stop - s.start for s in spans.values()))
        self.memory = self.block[: self.case.size(rank)]
        self.staging = {peer: self.block[span] for peer, span in spans.items()}
        self.packers = {
            peer: self.case.packer(rank, self.memory, peer, flat)
            for peer, flat in self.staging.items()
        }
        self._pipes = [os.open(folder / f"{n}.fifo", os.O_RDWR) for n in self.case.ranks]

    def staging_span(self, rank: int, peer: int) -> slice:
        peers = self.case.peers(rank)
        sizes = [self.case.pair_size(*sorted((rank, other))) for other in peers]
        start = self.case.size(rank) + sum(sizes[: peers.index(peer)])
        return slice(start, start + sizes[peers.index(peer)])

    def signal(self, rank: int) -> None:
        """Wakes a rank through a pipe, so that a peer pays almost nothing for control messages."""
        os.write(self._pipes[rank], bytes([self.rank]))

    def next_signal(self, progress: Callable[[], object] | None = None) -> int:
        """Waits for a signal, calling `progress` meanwhile. Returns the rank that sent it."""
        os.set_blocking(self._pipes[self.rank], progress is None)
        while True:
            with contextlib.suppress(BlockingIOError):
                return os.read(self._pipes[self.rank], 1)[0]
            progress()

    def contact_info(self) -> Any:
        """Returns what the other ranks need to reach this one. They get it in `connect_peers`."""

    def connect_peers(self, contacts: Sequence[Any]) -> list[str]:
        return list(self.setups)

    def run(self, setup: str, iteration: int) -> None:
        self.setups[setup](iteration)

    def clear(self) -> None:
        if not self.is_source:
            self.block[...] = 0

    def is_correct(self, iteration: int) -> bool:
        return self.is_source or self.case.is_correct(self.rank, self.memory, iteration)


class PeerProcesses:
    """An `Implementation` that sends each call to all of its processes."""

    def __init__(self, pipes: Sequence[Connection]) -> None:
        self._pipes = pipes
        self._answers()
        self.setups = self._call("connect_peers", self._call("contact_info"))[0]

    def clear(self) -> None:
        self._call("clear")

    def run(self, setup: str, iteration: int) -> None:
        self._call("run", setup, iteration)

    def is_correct(self, iteration: int) -> bool:
        return all(self._call("is_correct", iteration))

    def _call(self, *call: object) -> list[Any]:
        for pipe in self._pipes:
            pipe.send(call)
        return self._answers()

    def _answers(self) -> list[Any]:
        answers = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in answers]:
            if not (ready := multiprocessing.connection.wait(waiting, ANSWER_SECONDS)):
                raise CannotRunError(f"no answer in {ANSWER_SECONDS} s")
            for pipe in ready:
                try:
                    answers[pipe] = pipe.recv()
                except (EOFError, OSError):
                    raise CannotRunError("a process died") from None
                if isinstance(answers[pipe], CannotRunError):
                    raise answers[pipe]
        return [answers[pipe] for pipe in self._pipes]


@contextlib.contextmanager
def start_ranks(
    kind: str, scenario: Scenario, count: int | None = None, **environment: str
) -> Iterator[PeerProcesses]:
    """Starts the class `kind`, given as "module.Name", on the first `count` ranks."""
    context, pipes, processes = multiprocessing.get_context("forkserver"), [], []
    context.set_forkserver_preload([__name__, "torch.distributed.checkpoint"])
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        try:
            for rank in scenario.case.ranks:
                os.mkfifo(f"{folder}/{rank}.fifo")
            for rank in scenario.case.ranks[:count]:
                near, far = context.Pipe()
                arguments = (kind, scenario, rank, Path(folder), environment, far)
                processes.append(context.Process(target=_serve, args=arguments, daemon=True))
                processes[-1].start()
                far.close()
                pipes.append(near)
            yield PeerProcesses(pipes)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()


def _serve(
    kind: str, scenario: Scenario, rank: int, folder: Path, env: dict, pipe: Connection
) -> None:
    os.environ.update(env)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        _enter(scenario.hosts[rank].namespace)
        module, name = kind.split(".")
        own = getattr(importlib.import_module(f"{__package__}.{module}"), name)(
            scenario, rank, folder
        )
        pipe.send(None)
        while True:
            method, *arguments = pipe.recv()
            pipe.send(getattr(own, method)(*arguments))
    except EOFError:
        pass
    except CannotRunError as error:
        pipe.send(error)
    except Exception as error:
        pipe.send(CannotRunError(f"{type(error).__name__}: {error}"))
        raise


def _enter(namespace: str | None) -> None:
    """Does what `ip netns exec` does, without starting another interpreter."""
    if namespace is None:
        return
    libc, new_mounts, all_slaves = ctypes.CDLL(None, use_errno=True), 0x20000, 0x84000
    with open(f"/run/netns/{namespace}") as file:
        if (
            libc.setns(file.fileno(), 0)
            or libc.unshare(new_mounts)
            or libc.mount(b"", b"/", None, all_slaves, None)
            or libc.mount(b"sysfs", b"/sys", b"sysfs", 0, None)
        ):
            raise OSError(ctypes.get_errno(), f"cannot enter the namespace {namespace}")
