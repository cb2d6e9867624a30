"""The host backend, as `backends.interface` describes it."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from tensorway.backends.host.copiers import Copiers
from tensorway.backends.host.memory import RankMemory, Registers
from tensorway.backends.host.prepared import Prepared
from tensorway.backends.host.running import SMALL_COPY, Resources, Running
from tensorway.backends.interface import BackendConfig
from tensorway.backends.kernel.checksum import checksum, locate_region
from tensorway.backends.tcp.transport import Transport
from tensorway.backends.threads import ThreadPool
from tensorway.core.errors import CancelledError, TensorwayError
from tensorway.core.plans.program import NodePlan
from tensorway.core.plans.run import Outcome, Progress, Run
from tensorway.core.tensors.layout import RankLayout
from tensorway.core.tensors.memory_map import MemoryMap
from tensorway.core.tensors.region import Region

_CLOSE_SECONDS = 5.0


@dataclass(eq=False)
class _Loaded:
    plan: NodePlan
    # By the run's memories.
    prepared: dict[frozenset[tuple[tuple[str, int], int]], Prepared] = field(default_factory=dict)


class HostBackend:
    """Serves all the host devices of a node. A small copy is done before `start` returns."""

    def __init__(self, config: BackendConfig) -> None:
        self._devices = config.devices
        registers = {name: Registers(config.node.device(name).registers) for name in config.devices}
        threads = self._threads = ThreadPool("host")
        self._transport = Transport(config)
        self._resources = Resources(
            registers, self._transport, threads, Copiers(threads), config.lease
        )
        self._memories: dict[int, RankMemory] = {}
        self._plans: dict[bytes, _Loaded] = {}
        self._runs: dict[int, Running] = {}
        self._run_ended = threading.Condition()
        for each in registers.values():
            threads.submit(each.fault_in)

    @property
    def port(self) -> int:
        return self._transport.port

    def map(
        self, memory_id: int, layout: RankLayout, memory: MemoryMap, fds: Sequence[int]
    ) -> None:
        mapped = RankMemory(layout, memory, fds)
        self.unmap(memory_id)
        self._memories[memory_id] = mapped
        self._threads.submit(mapped.fault_in)

    def unmap(self, memory_id: int) -> None:
        if (memory := self._memories.pop(memory_id, None)) is None:
            return
        for loaded in self._plans.values():
            for memories in list(loaded.prepared):
                if any(used == memory_id for _, used in memories):
                    del loaded.prepared[memories]
        memory.close()

    def load(self, plan_id: bytes, plan: NodePlan) -> None:
        self._plans[plan_id] = _Loaded(plan)

    def unload(self, plan_id: bytes) -> None:
        self._plans.pop(plan_id, None)

    def start(self, run: Run, done: Callable[[Outcome], None]) -> None:
        running = self._runs[run.attempt] = Running(
            self._resources, run, partial(self._end, run.attempt, done)
        )
        loaded = self._plans.get(run.plan_id)
        prepared = loaded.prepared.get(frozenset(run.memories.items())) if loaded else None
        begin = partial(running.begin, lambda: prepared or self._prepare(loaded, run))
        if prepared and not prepared.lanes and prepared.copied_bytes * run.pages <= SMALL_COPY:
            begin()
            return
        try:
            self._threads.submit(begin)
        except RuntimeError as error:
            self._end(run.attempt, done, Outcome(error, {}, 0))

    def abort(self, attempt: int) -> None:
        if running := self._runs.get(attempt):
            running.fail(CancelledError("the run was aborted"))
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
        def work() -> None:
            try:
                result: list[int] | Exception = _checksums(self._memory(memory_id), regions)
            except Exception as error:
                result = error
            done(result)

        self._threads.submit(work)

    def close(self) -> None:
        for attempt in list(self._runs):
            self.abort(attempt)
        with self._run_ended:
            is_quiet = self._run_ended.wait_for(lambda: not self._runs, _CLOSE_SECONDS)
        self._transport.close()
        self._threads.close()
        if is_quiet:  # else a thread may yet touch the memory
            for memory_id in list(self._memories):
                self.unmap(memory_id)
            for registers in self._resources.registers.values():
                registers.close()

    def _memory(self, memory_id: int) -> RankMemory:
        with contextlib.suppress(KeyError):
            return self._memories[memory_id]
        raise TensorwayError(f"the worker has not mapped memory {memory_id}")

    def _prepare(self, loaded: _Loaded | None, run: Run) -> Prepared:
        if loaded is None:
            raise TensorwayError("the worker has not loaded the plan")
        prepared = Prepared(
            loaded.plan, self._devices, lambda *rank: self._memory(run.memories[rank]).rank, run
        )
        loaded.prepared[frozenset(run.memories.items())] = prepared
        return prepared

    def _end(self, attempt: int, done: Callable[[Outcome], None], outcome: Outcome) -> None:
        with self._run_ended:
            del self._runs[attempt]
            self._run_ended.notify()
        done(outcome)


def _checksums(memory: RankMemory, regions: Sequence[Region]) -> list[int]:
    sums = []
    for region in regions:
        with memory.using():
            sums.append(checksum(region, *locate_region(memory.rank, region)))
    return sums
