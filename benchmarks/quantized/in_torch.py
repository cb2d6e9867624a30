"""What RL frameworks do: `full_tensor()`, quantise in torch, and broadcast, here through gloo.

There is a process for each rank. Only the first source rank quantises, and its broadcasts overlap
with the next tensor's gather. The receivers' buffers are made beforehand.
"""

import contextlib
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.quantized.model import DESTINATIONS, SOURCES, weights
from benchmarks.support.timing import Timer
from rigs.quantized import quantize

_ANSWER_SECONDS = 180
_BLOCK = 128


@contextlib.contextmanager
def gather_quantize_broadcast(layers: int) -> Iterator[Timer]:
    """Yields a timer, once its result has been compared with quantising the whole tensors."""
    context, pipes, processes = multiprocessing.get_context("spawn"), [], []

    def run(command: str = "sync") -> float:
        started = time.perf_counter()
        for pipe in pipes:
            pipe.send(command)
        if not all(pipe.poll(_ANSWER_SECONDS) and pipe.recv() for pipe in pipes):
            raise RuntimeError(f"torch failed at {command!r}")
        return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(SOURCES + DESTINATIONS):
                near, far = context.Pipe()
                processes.append(context.Process(target=_serve, args=(rank, layers, folder, far)))
                processes[-1].start()
                far.close()
                pipes.append(near)
            run(), run("check")
            yield run
        finally:
            for process in processes:
                process.kill()
                process.join()


def _serve(rank: int, layers: int, folder: str, pipe: Connection) -> None:
    import torch

    torch.set_num_threads(1)
    world = SOURCES + DESTINATIONS
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", rank=rank, world_size=world
    )
    own = _Rank(torch, rank, layers)
    with contextlib.suppress(EOFError):
        while command := pipe.recv():
            pipe.send(own.check() if command == "check" else own.sync())


class _Rank:
    def __init__(self, torch: Any, rank: int, layers: int) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.tensor import DTensor, Shard

        self.torch, self.dist, self.rank = torch, torch.distributed, rank
        sources = self.dist.new_group(range(SOURCES))
        self.group = self.dist.new_group([0, *range(SOURCES, SOURCES + DESTINATIONS)])
        self.model = list(weights(layers).values())
        wholes = [torch.from_numpy(w.view("int16")).view(torch.bfloat16) for w in self.model]
        if rank < SOURCES:
            mesh = DeviceMesh.from_group(sources, "cpu")
            rows = (whole.chunk(SOURCES)[rank].clone() for whole in wholes)
            self.shards = [DTensor.from_local(each, mesh, [Shard(0)]) for each in rows]
            return
        self.buffers = [
            buffer
            for n, k in (whole.shape for whole in wholes)
            for buffer in (
                torch.zeros(n, k, dtype=torch.uint8),
                torch.zeros(n // _BLOCK, k // _BLOCK),
            )
        ]
        self.held = [self._columns(buffer).clone() for buffer in self.buffers]

    def sync(self) -> bool:
        if self.rank >= SOURCES:
            works = [self.dist.broadcast(each, 0, self.group, True) for each in self.buffers]
            for work, held, buffer in zip(works, self.held, self.buffers, strict=True):
                work.wait()
                held.copy_(self._columns(buffer))
            return True
        works = []
        for shard in self.shards:
            whole = shard.full_tensor()
            for part in self._quantize(whole) if self.rank == 0 else ():
                works.append(self.dist.broadcast(part, 0, self.group, True))
        return all(work.wait() for work in works)

    def check(self) -> bool:
        if self.rank < SOURCES:
            return True
        parts = (part for whole in self.model for part in quantize(whole, "fp8-block"))
        return all(
            held.numpy().tobytes() == self._columns(part).tobytes()
            for held, part in zip(self.held, parts, strict=True)
        )

    def _columns(self, whole: Any) -> Any:
        width, number = whole.shape[1] // DESTINATIONS, self.rank - SOURCES
        return whole[:, number * width : (number + 1) * width]

    def _quantize(self, whole: Any) -> tuple[Any, Any]:
        blocks = whole.view(len(whole) // _BLOCK, _BLOCK, -1, _BLOCK)
        scales = blocks.abs().float().amax((1, 3), keepdim=True).clamp(1e-4) / 448
        codes = (blocks * (1 / scales)).to(self.torch.float8_e4m3fn)
        return codes.view(whole.shape).view(self.torch.uint8), scales[:, 0, :, 0].contiguous()
