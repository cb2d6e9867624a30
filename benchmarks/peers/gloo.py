"""Row shards to column shards through torch's gloo, with a process for each rank.

All buffers are made beforehand, and operations are posted without waiting wherever that is allowed.
"""

import contextlib
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.support.weights import chunk, load_weights

SOURCES, DESTINATIONS = 4, 2
# Trainers use an all-gather, because that is what a sharded tensor's `full_tensor` does. A gather
# on one rank moves the fewest bytes of any gather.
ALL_GATHER = "all-gather, broadcast, slice"
GATHER = "gather on one rank, broadcast, slice"
# The hand-written plans send a message for each piece, which is received in place, or one for each
# pair of ranks.
PLANNED = ("a message a piece", "a message a pair")
METHODS = (ALL_GATHER, GATHER, *PLANNED)
_ANSWER_SECONDS = 180


@contextlib.contextmanager
def gloo() -> Iterator[Callable[[str], None]]:
    """Yields a function that runs the named method. Each has been checked bit for bit."""
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []

    def run(command: str) -> None:
        for pipe in pipes:
            pipe.send(command)
        for pipe in pipes:
            if not (pipe.poll(_ANSWER_SECONDS) and pipe.recv()):
                raise RuntimeError(f"gloo failed at {command!r}")

    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(SOURCES + DESTINATIONS):
                near, far = context.Pipe()
                processes.append(context.Process(target=_serve, args=(rank, folder, far)))
                processes[-1].start()
                far.close()
                pipes.append(near)
            for method in METHODS:
                run(method)
                run("check")
            yield run
        finally:
            for process in processes:
                process.kill()
                process.join()


def _serve(rank: int, folder: str, pipe: Connection) -> None:
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{folder}/store", rank=rank, world_size=SOURCES + DESTINATIONS
    )
    own = _Rank(torch, rank)
    commands = dict(
        zip(METHODS, (own.all_gather, own.gather, own.by_piece, own.by_pair), strict=True)
    )
    with contextlib.suppress(EOFError):
        while command := pipe.recv():
            pipe.send(own.check() if command == "check" else commands[command]() is None)


class _Rank:
    def __init__(self, torch: Any, rank: int) -> None:
        self.dist, self.rank, self.is_source = torch.distributed, rank, rank < SOURCES
        self.sources = self.dist.new_group(range(SOURCES))
        self.broadcast_group = self.dist.new_group([0, *range(SOURCES, SOURCES + DESTINATIONS)])
        # gloo moves any 16 bits as float16.
        self.expected = [torch.from_numpy(w.view("float16")) for w in load_weights().values()]
        self.whole = [torch.zeros_like(w) for w in self.expected]
        self.shards = [self._cut(w, rank).clone().contiguous() for w in self.expected]
        if not self.is_source:
            self.check()
        self.peers = range(SOURCES, SOURCES + DESTINATIONS) if self.is_source else range(SOURCES)
        self.pieces = {peer: [self._cut(s, peer) for s in self.shards] for peer in self.peers}
        self.flat, self.packed = {}, {}
        for peer, pieces in self.pieces.items():
            sizes = [piece.numel() for piece in pieces]
            self.flat[peer] = torch.zeros(sum(sizes), dtype=torch.float16)
            parts = zip(self.flat[peer].split(sizes), pieces, strict=True)
            self.packed[peer] = [part.view(piece.shape) for part, piece in parts]
        self._copy_all = torch._foreach_copy_

    @staticmethod
    def _cut(tensor: Any, rank: int) -> Any:
        layout = (0, rank, SOURCES) if rank < SOURCES else (1, rank - SOURCES, DESTINATIONS)
        return tensor[chunk(tuple(tensor.shape), *layout).slices]

    def all_gather(self) -> None:
        self._broadcast(
            lambda shard, whole: self.dist.all_gather_single(whole, shard, self.sources, True)
        )

    def gather(self) -> None:
        def on_first(shard: Any, whole: Any) -> Any:
            parts = list(whole.chunk(SOURCES)) if self.rank == 0 else None
            return self.dist.gather(shard, parts, 0, self.sources, async_op=True)

        self._broadcast(on_first)

    def _broadcast(self, gather: Callable[[Any, Any], Any]) -> None:
        gathers = list(map(gather, self.shards, self.whole)) if self.is_source else []
        broadcasts = []
        for n, whole in enumerate(self.whole):
            if self.is_source:
                gathers[n].wait()
            if self.rank == 0 or not self.is_source:
                broadcasts.append(
                    self.dist.broadcast(whole, 0, self.broadcast_group, async_op=True)
                )
        for n, work in enumerate(broadcasts):
            work.wait()
            if not self.is_source:
                self.shards[n].copy_(self._cut(self.whole[n], self.rank))

    def by_piece(self) -> None:
        works = []
        for n in range(len(self.shards)):
            for peer in self.peers:
                piece = self.pieces[peer][n]
                if not self.is_source:
                    works.append(self.dist.irecv(piece, peer, tag=n))
                    continue
                if not piece.is_contiguous():
                    piece = self.packed[peer][n].copy_(piece)
                works.append(self.dist.isend(piece, peer, tag=n))
        for work in works:
            work.wait()

    def by_pair(self) -> None:
        works = {}
        for peer in self.peers:
            if self.is_source:
                self._copy_all(self.packed[peer], self.pieces[peer])
            post = self.dist.isend if self.is_source else self.dist.irecv
            works[peer] = post(self.flat[peer], peer)
        for peer, work in works.items():
            work.wait()
            if not self.is_source:
                self._copy_all(self.pieces[peer], self.packed[peer])

    def check(self) -> bool:
        """Checks this rank's shards, and clears what it received for the next method."""
        pairs = zip(self.shards, self.expected, strict=True)
        same = all(
            s.numpy().tobytes() == self._cut(w, self.rank).numpy().tobytes() for s, w in pairs
        )
        for tensor in self.whole + ([] if self.is_source else self.shards):
            tensor.zero_()
        return same
