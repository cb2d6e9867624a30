"""The GPU backend, as `backends.interface` describes it."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from tensorway.backends.gpu.assembly import Prepared
from tensorway.backends.gpu.device.checksums import checksum_regions
from tensorway.backends.gpu.device.gpu import Gpu
from tensorway.backends.gpu.device.mappings import Mappings
from tensorway.backends.gpu.device.tables import build_tables
from tensorway.backends.gpu.engine import Engine
from tensorway.backends.gpu.nccl.communicator import load_nccl
from tensorway.backends.gpu.running import Running
from tensorway.backends.gpu.steps.base import RunState
from tensorway.backends.interface import BackendConfig
from tensorway.backends.kernel.build import MappedRank
from tensorway.backends.tcp.transport import Transport
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.errors import CancelledError, TensorwayError
from tensorway.core.plans.program import NodePlan
from tensorway.core.plans.run import Outcome, Progress, Run
from tensorway.core.tensors.layout import RankLayout
from tensorway.core.tensors.memory_map import MemoryMap
from tensorway.core.tensors.region import Region

_CLOSE_SECONDS = 5.0

T = TypeVar("T")


@dataclass(eq=False)
class _Loaded:
    plan: NodePlan
    program: int | None  # this GPU's
    # By the ids of the bindings' memories.
    prepared: dict[tuple[int, ...], Prepared] = field(default_factory=dict)


class NcclBackend:
    """Serves one GPU. Its process needs the variables that `worker_environment` gives."""

    def __init__(self, config: BackendConfig) -> None:
        (name,) = config.devices
        device = config.node.device(name)
        self._device, self._lease = DeviceId(config.node.name, name), config.lease
        self._gpu = Gpu(device.uuid, device.registers)
        load_nccl()
        self._transport = Transport(config)
        self._engine = Engine(self._gpu, self._device, config, self._transport)
        self._threads = self._engine.resources.threads
        self._mappings = Mappings()
        self._plans: dict[bytes, _Loaded] = {}
        self._runs: dict[int, Running] = {}
        self._checksumming = threading.Lock()
        self._unmapping = threading.Lock()

    @property
    def port(self) -> int:
        return self._transport.port

    def map(
        self, memory_id: int, layout: RankLayout, memory: MemoryMap, fds: Sequence[int]
    ) -> None:
        self.unmap(memory_id)
        self._gpu.bind()
        self._mappings.map(memory_id, layout, memory)

    def unmap(self, memory_id: int) -> None:
        for loaded in self._plans.values():
            for memories in [each for each in list(loaded.prepared) if memory_id in each]:
                del loaded.prepared[memories]
        self._gpu.bind()
        with self._unmapping:
            self._mappings.unmap(memory_id)

    def load(self, plan_id: bytes, plan: NodePlan) -> None:
        own = (n for n, program in enumerate(plan.programs) if program.device == self._device)
        self._plans[plan_id] = _Loaded(plan, next(own, None))

    def unload(self, plan_id: bytes) -> None:
        self._plans.pop(plan_id, None)

    def start(self, run: Run, done: Callable[[Outcome], None]) -> None:
        state = RunState(self._gpu, self._device, run, self._lease)
        running = self._runs[run.attempt] = Running(self._engine.resources, state)
        self._engine.add(running, partial(self._end, run.attempt, done))
        try:
            self._prepare(run, lambda made: self._engine.call_soon(partial(running.begin, made)))
        except Exception as error:
            self._engine.call_soon(partial(running.begin, error))

    def abort(self, attempt: int) -> None:
        if running := self._runs.get(attempt):
            error = CancelledError("the run was aborted")
            self._engine.call_soon(partial(running.state.fail, error))
        else:
            self._transport.refuse(attempt)

    def progress(self) -> dict[int, Progress]:
        return {attempt: running.progress() for attempt, running in self._runs.copy().items()}

    def checksum(
        self,
        memory_id: int,
        regions: Sequence[Region],
        done: Callable[[list[int] | Exception], None],
    ) -> None:
        def work() -> list[int]:
            with self._checksumming:
                return checksum_regions(self._gpu, regions, partial(self._using, memory_id))

        self._in_background(work, done)

    def close(self) -> None:
        is_quiet = self._engine.close(_CLOSE_SECONDS)
        self._transport.close()
        if is_quiet:  # else freeing would wait for a kernel that may never end
            self._plans.clear()
            for memory_id in list(self._mappings.ranks):
                self.unmap(memory_id)
            self._gpu.bind()
            self._gpu.close()

    @contextlib.contextmanager
    def _using(self, memory_id: int) -> Iterator[MappedRank]:
        """A verification is not a run, so its memory may be unmapped at any time but now."""
        with self._unmapping:
            yield self._rank(memory_id)

    def _rank(self, memory_id: int) -> MappedRank:
        if memory_id not in self._mappings.ranks:
            raise TensorwayError(f"the worker has not mapped memory {memory_id}")
        return self._mappings.ranks[memory_id]

    def _prepare(self, run: Run, ready: Callable[[Prepared | Exception | None], None]) -> None:
        if (loaded := self._plans.get(run.plan_id)) is None:
            raise TensorwayError("the worker has not loaded the plan")
        if (number := loaded.program) is None:
            return ready(None)
        program = loaded.plan.programs[number]
        memories = tuple(run.memories[each.set_name, each.rank] for each in program.bindings)
        if memories in loaded.prepared:
            return ready(loaded.prepared[memories])
        ranks = list(map(self._rank, memories))

        def build() -> Prepared:
            tables = build_tables(self._gpu, loaded.plan, number, ranks, run)
            return loaded.prepared.setdefault(memories, Prepared(program, tables))

        return self._in_background(build, ready)

    def _in_background(self, work: Callable[[], T], done: Callable[[T | Exception], None]) -> None:
        def run() -> None:
            try:
                self._gpu.bind()
                result: T | Exception = work()
            except Exception as error:
                result = error
            done(result)

        self._threads.submit(run)

    def _end(self, attempt: int, done: Callable[[Outcome], None], outcome: Outcome) -> None:
        del self._runs[attempt]
        done(outcome)
