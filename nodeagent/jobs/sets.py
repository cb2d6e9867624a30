"""The sets that one job holds on one node, and the handlers of the requests in jobs.proto.

The loader passes each request to `JobSets.answer`. The sets are attached through the ordinary
client, so the agent treats them like any user's.
"""

from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tensorway.client import Client, TensorSet, connect
from tensorway.core.errors import InputError
from tensorway.core.system.cgroups import available_memory
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.layout import RankLayout
from tensorway.formats.checkpoints import hub
from tensorway.formats.checkpoints.checkpoint import Checkpoint
from tensorway.formats.checkpoints.companions import first_companions, read_companions
from tensorway.formats.checkpoints.data_dir import DataDir
from tensorway.formats.checkpoints.folders import locate
from tensorway.formats.checkpoints.output import OutputFolder
from tensorway.formats.checkpoints.quantized import as_stored
from tensorway.formats.pattern import fill_pattern
from tensorway.nodeagent.jobs import saving
from tensorway.nodeagent.jobs.rank_memory import JobMemory, Reader
from tensorway.protos import jobs_pb2 as pb
from tensorway.protos.convert.layouts import decode_rank_layout, encode_rank_layout

_LOCK_SECONDS = 600.0
_LOADING_THREADS = 8


@dataclass
class _JobSet:
    spec: pb.Set
    memories: list[JobMemory] = field(default_factory=list)
    handles: list[TensorSet] = field(default_factory=list)
    outputs: list[OutputFolder] = field(default_factory=list)

    def close_outputs(self) -> None:
        while self.outputs:
            self.outputs.pop().close()

    def close(self) -> None:
        self.close_outputs()
        while self.handles:
            self.handles.pop().close()


class JobSets:
    def __init__(self, socket: str, data_dir: DataDir) -> None:
        self._socket = socket
        self._data_dir = data_dir
        self._held: dict[str, _JobSet] = {}
        self._inspected: dict[str, Checkpoint] = {}

    def answer(self, request: pb.Request) -> pb.Reply:
        match request.WhichOneof("kind"):
            case "resolve":
                resolved = hub.resolve(request.resolve)
                return pb.Reply(resolved=resolved.path, from_cache=resolved.from_cache)
            case "inspect":
                return self._inspect(request.inspect)
            case "check":
                return self._check(request.check.sets)
            case "create":
                for spec in request.create.sets:
                    self._create(spec)
            case "stage":
                for spec in request.stage.sets:
                    self._stage(self._named(spec.name), request.stage.companions)
            case "commit":
                for name in request.commit.names:
                    for output in self._named(name).outputs:
                        output.commit()
            case "prune":
                for held in map(self._named, request.prune.names):
                    if held.spec.save and held.outputs:
                        saving.prune_ranks(held.outputs[0], held.spec, self._data_dir)
            case "finish":
                self._release(set(self._held) - set(request.finish.names))
                self.close_outputs()
                return pb.Reply(names=self._held)
            case "release":
                self._release(set(self._held) & set(request.release.names))
            case _:
                raise InputError("unknown job request: is this agent older than the command?")
        return pb.Reply()

    def close_outputs(self) -> None:
        for held in self._held.values():
            held.close_outputs()

    @cached_property
    def _client(self) -> Client:
        return connect(self._socket)

    def _named(self, name: str) -> _JobSet:
        if name not in self._held:
            raise InputError(f"this job holds no set {name!r} here")
        return self._held[name]

    def _inspect(self, asked: pb.Inspect) -> pb.Reply:
        reply = pb.Reply()
        if asked.tensors:
            checkpoint = Checkpoint(asked.path, self._data_dir, asked.timeout)
            self._inspected[asked.path] = checkpoint
            reply.stored.CopyFrom(encode_rank_layout(checkpoint.stored()))
            reply.save_id = checkpoint.save_id
        if asked.companions:
            reply.MergeFrom(self._companions(asked))
        return reply

    def _companions(self, asked: pb.Inspect) -> pb.Reply:
        """Reads them from the folder that `asked` names, or from the one that holds its file."""
        folder, file = locate(asked.path, self._data_dir, asked.timeout)
        source = self._inspected.get(asked.path)
        loaded = source.first_file if source else file or ""
        weights_name, files, left_out = read_companions(
            folder, loaded, with_adapter=source is not None and file is None
        )
        if not asked.all_companions:
            files = first_companions(weights_name, files)
        return pb.Reply(weights_name=weights_name, companions=files, left_out=left_out)

    def _check(self, specs: Iterable[pb.Set]) -> pb.Reply:
        for spec in specs:
            layouts = [as_stored(decode_rank_layout(rank.layout)) for rank in spec.ranks]
            saving.check_save(spec, layouts, self._data_dir)
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        # The command adds up the needs of nodes that give one name, because they share that memory.
        memory, limited_by = available_memory()
        return pb.Reply(
            machine=machine + limited_by, available_memory=memory, saves_all_companions=True
        )

    def _create(self, spec: pb.Set) -> None:
        if spec.name in self._held:
            raise InputError(f"this job already holds a set {spec.name!r} here")
        held = self._held[spec.name] = _JobSet(spec)
        for rank in spec.ranks:
            layout = decode_rank_layout(rank.layout)
            held.memories.append(JobMemory(self._client, layout, rank.device, rank.uuid))
        if spec.load:
            checkpoint = self._inspected.pop(spec.load)
            _run_in_threads(fill for each in held.memories for fill in each.fills(checkpoint.read))
            checkpoint.check_unchanged()
        elif spec.pattern:
            _run_in_threads(
                fill for each in held.memories for fill in each.fills(_pattern(each.layout))
            )
        for rank, memory in zip(spec.ranks, held.memories, strict=True):
            handle = self._client.attach(
                spec.name,
                memory.shards(),
                rank=rank.rank,
                world_size=spec.world_size,
                device=rank.device,
            )
            held.handles.append(handle)
            if spec.HasField("contents"):
                with handle.write(version=1, timeout=_LOCK_SECONDS):
                    pass

    def _stage(self, held: _JobSet, companions: Mapping[str, bytes]) -> None:
        with ExitStack() as locks:
            for handle in held.handles:
                locks.enter_context(handle.read(timeout=_LOCK_SECONDS))
            if held.spec.save:
                held.outputs.append(OutputFolder(held.spec.save, self._data_dir))
                saving.write_ranks(held.outputs[-1], held.spec, held.memories)
            if held.spec.save_model:
                held.outputs.append(OutputFolder(held.spec.save_model, self._data_dir))
                saving.write_model(
                    held.outputs[-1], held.spec, held.memories, companions, self._data_dir
                )

    def _release(self, names: set[str]) -> None:
        for name in names:
            self._held.pop(name).close()


def _run_in_threads(tasks: Iterable[Callable[[], None]]) -> None:
    """Raises the first error without waiting for the other tasks, which may be stalled."""
    pool = futures.ThreadPoolExecutor(_LOADING_THREADS)
    running: set[futures.Future[None]] = set()
    try:
        for task in tasks:
            if len(running) == 2 * _LOADING_THREADS:
                done, running = futures.wait(running, return_when=futures.FIRST_COMPLETED)
                for each in done:
                    each.result()
            running.add(pool.submit(task))
        for each in futures.as_completed(running):
            each.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _pattern(layout: RankLayout) -> Reader:
    def read(name: str, box: Box, out: NDArray[Any]) -> None:
        holding = layout.holding(name)
        fill_pattern(name, holding.dtype, holding.shape, box, out)

    return read
