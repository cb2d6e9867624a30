"""A contender's ranks as processes on their hosts, and how its set-ups are timed and checked."""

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

from benchmarks.peers.cases import Pages, Weights

ANSWER_SECONDS = 180
_TIMED_SECONDS, _MOST_TURNS = 1.5, 15


class CannotRunError(Exception):
    """Its text goes into the table."""


class Host(NamedTuple):
    name: str
    namespace: str | None = None
    address: str = "127.0.0.1"
    interface: str = "lo"


@dataclass
class Scene:
    title: str
    case: Weights | Pages
    hosts: list[Host]  # of each rank

    @property
    def one_node(self) -> bool:
        return len(set(self.hosts)) == 1


class Contender(Protocol):
    setups: Sequence[str]

    def clear(self) -> None: ...

    def run(self, setup: str, turn: int) -> None: ...

    def is_right(self, turn: int) -> bool: ...


def best_times(contender: Contender, link_bound: bool) -> dict[str, float]:
    """Each set-up's best time. Its first and last copy are checked, and both start from zeros."""
    best, turns = {}, iter(range(1, 1 << 30))

    def timed(setup: str, check: bool = False) -> float:
        turn = next(turns)
        if check:
            contender.clear()
        started = time.perf_counter()
        contender.run(setup, turn)
        seconds = time.perf_counter() - started
        if check and not contender.is_right(turn):
            raise CannotRunError(f"wrong bytes arrived ({setup})")
        return seconds

    for setup in contender.setups:
        times = [timed(setup, check=True)]
        # Warming up changes nothing where a slow link sets the time.
        if not (link_bound and times[0] > 2 * _TIMED_SECONDS):
            while sum(times[1:], min(times)) < _TIMED_SECONDS and len(times) < _MOST_TURNS:
                times.append(timed(setup))
            times.append(timed(setup, check=True))
        best[setup] = min(times)
    return best


class Rank:
    """One process of a contender. `setups` maps each one's name to a function of the turn."""

    setups: Mapping[str, Callable[[int], None]]

    def __init__(self, scene: Scene, rank: int, folder: Path) -> None:
        self.scene, self.case, self.rank, self.folder = scene, scene.case, rank, folder
        self.host, self.is_source = scene.hosts[rank], scene.case.is_source(rank)
        self.peers = self.case.peers(rank)
        # One block, to register once: the rank's data, then a staging buffer for each peer.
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
        """Through a pipe, so that a contender's control messages cost it nothing."""
        os.write(self._pipes[rank], bytes([self.rank]))

    def next_signal(self, progress: Callable[[], object] | None = None) -> int:
        """Who sent it. `progress` is called meanwhile."""
        os.set_blocking(self._pipes[self.rank], progress is None)
        while True:
            with contextlib.suppress(BlockingIOError):
                return os.read(self._pipes[self.rank], 1)[0]
            progress()

    def card(self) -> Any:
        """What the other ranks are given in `meet`."""

    def meet(self, cards: Sequence[Any]) -> list[str]:
        return list(self.setups)

    def run(self, setup: str, turn: int) -> None:
        self.setups[setup](turn)

    def clear(self) -> None:
        if not self.is_source:
            self.block[...] = 0

    def is_right(self, turn: int) -> bool:
        return self.is_source or self.case.is_right(self.rank, self.memory, turn)


class Ranks:
    """A `Contender` whose every call goes to all its processes."""

    def __init__(self, pipes: Sequence[Connection]) -> None:
        self._pipes = pipes
        self._answers()
        self.setups = self._call("meet", self._call("card"))[0]

    def clear(self) -> None:
        self._call("clear")

    def run(self, setup: str, turn: int) -> None:
        self._call("run", setup, turn)

    def is_right(self, turn: int) -> bool:
        return all(self._call("is_right", turn))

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
def started(
    kind: str, scene: Scene, count: int | None = None, **environment: str
) -> Iterator[Ranks]:
    """`kind` is a class, as "module.Name" in this package. It runs on the first `count` ranks."""
    context, pipes, processes = multiprocessing.get_context("forkserver"), [], []
    context.set_forkserver_preload([__name__, "torch.distributed.checkpoint"])
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        try:
            for rank in scene.case.ranks:
                os.mkfifo(f"{folder}/{rank}.fifo")
            for rank in scene.case.ranks[:count]:
                near, far = context.Pipe()
                arguments = (kind, scene, rank, Path(folder), environment, far)
                processes.append(context.Process(target=_serve, args=arguments, daemon=True))
                processes[-1].start()
                far.close()
                pipes.append(near)
            yield Ranks(pipes)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()


def _serve(kind: str, scene: Scene, rank: int, folder: Path, env: dict, pipe: Connection) -> None:
    os.environ.update(env)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        _enter(scene.hosts[rank].namespace)
        module, name = kind.split(".")
        own = getattr(importlib.import_module(f"{__package__}.{module}"), name)(scene, rank, folder)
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
    """What `ip netns exec` does, without starting another interpreter."""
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
