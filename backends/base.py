"""The bookkeeping that both backends share: their mapped memories, loaded plans and active runs.

`HostBackend` and `GpuBackend` extend `BaseBackend`, and `interface.Backend` documents its public
methods. Whatever a backend has prepared for a plan holds raw addresses, so it must be dropped
before any memory that it names is unmapped.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, Protocol, TypeVar

from tensorway.backends.kernel.quantized import QuantizedRank
from tensorway.backends.threads import ThreadPool
from tensorway.backends.transport import DataTransport
from tensorway.core.errors import CancelledError, TensorwayError
from tensorway.core.plans.program import NodePlan
from tensorway.core.plans.run import Progress, RunResult
from tensorway.core.tensors.layout import RankLayout
from tensorway.core.tensors.region import Region

CLOSE_SECONDS = 5.0  # how long `close` waits for runs to end

Memory = TypeVar("Memory")  # a rank's memory, as one backend maps it
Prepared = TypeVar("Prepared")  # what one backend works out once for a plan and its memories
T = TypeVar("T")

MemoryKey = frozenset[tuple[tuple[str, int], int]]  # items of `Run.memories`


class ActiveRun(Protocol):
    """A run that has not ended. Any thread may call it."""

    def fail(self, error: Exception) -> None: ...

    def progress(self) -> Progress: ...


@dataclass(eq=False)
class LoadedPlan(Generic[Prepared]):
    plan: NodePlan
    prepared: dict[MemoryKey, Prepared] = field(default_factory=dict)


class BaseBackend(ABC, Generic[Memory, Prepared]):
    def __init__(self, transport: DataTransport, threads: ThreadPool) -> None:
        self._transport, self._threads = transport, threads
        self._memories: dict[int, Memory] = {}
        # Each quantised view, with the id of the memory that it reads.
        self._views: dict[int, tuple[QuantizedRank, int]] = {}
        self._plans: dict[bytes, LoadedPlan[Prepared]] = {}
        self._runs: dict[int, ActiveRun] = {}
        self._run_ended = threading.Condition()

    @property
    def port(self) -> int:
        return self._transport.port

    @property
    def transport(self) -> DataTransport:
        return self._transport

    def unmap(self, memory_id: int) -> None:
        memory = self._memories.pop(memory_id, None)
        views = self._views.copy()  # another thread may add one meanwhile
        gone = {memory_id, *(view for view, (_, read) in views.items() if read == memory_id)}
        for view in gone:
            self._views.pop(view, None)
        for loaded in list(self._plans.values()):  # another thread may load a plan meanwhile
            for key in list(loaded.prepared):
                if any(used in gone for _, used in key):
                    del loaded.prepared[key]
        if memory is not None:
            self._release(memory)

    def load(self, plan_id: bytes, plan: NodePlan) -> None:
        self._plans[plan_id] = LoadedPlan(plan)

    def unload(self, plan_id: bytes) -> None:
        self._plans.pop(plan_id, None)

    def abort(self, attempt: int) -> None:
        if active := self._runs.get(attempt):
            active.fail(CancelledError("the run was aborted"))
        else:
            self._transport.refuse(attempt)

    def progress(self) -> dict[int, Progress]:
        return {attempt: active.progress() for attempt, active in self._runs.copy().items()}

    def measure(
        self,
        view_id: int,
        memory_id: int,
        recipe: RankLayout,
        done: Callable[[bytes | Exception], None],
    ) -> None:
        def work() -> bytes:
            if view_id not in self._views:
                self._views[view_id] = self._make_view(memory_id, recipe), memory_id
            return self._measure(self._view(view_id), memory_id)

        self._in_background(work, done)

    def replace_partial_scales(
        self, view_id: int, scales: bytes, done: Callable[[Exception | None], None]
    ) -> None:
        def work() -> None:
            if len(scales) != (view := self._view(view_id)).partial_scales.size:
                raise TensorwayError("the worker was sent the wrong number of scales")
            self._replace_partial_scales(view, scales)

        self._in_background(work, done)

    def checksum(
        self,
        memory_id: int,
        regions: Sequence[Region],
        done: Callable[[list[int] | Exception], None],
    ) -> None:
        self._in_background(partial(self._checksums, memory_id, regions), done)

    def close(self) -> None:
        has_stopped = self._stop_runs()
        self._transport.close()
        self._threads.close()
        # Otherwise a thread or a GPU kernel may still touch the memory, so it must stay mapped.
        if has_stopped:
            self._plans.clear()
            for memory_id in list(self._memories):
                self.unmap(memory_id)
            self._free_registers()

    @abstractmethod
    def _release(self, memory: Memory) -> None:
        """Unmaps a memory that no run uses. A checksum may still be reading it."""

    @abstractmethod
    def _checksums(self, memory_id: int, regions: Sequence[Region]) -> list[int]:
        """Runs on a background thread, so the memory may be unmapped meanwhile."""

    @abstractmethod
    def _make_view(self, memory_id: int, recipe: RankLayout) -> QuantizedRank: ...

    @abstractmethod
    def _measure(self, view: QuantizedRank, memory_id: int) -> bytes:
        """Runs on a background thread, so the memory may be unmapped meanwhile."""

    @abstractmethod
    def _replace_partial_scales(self, view: QuantizedRank, scales: bytes) -> None: ...

    @abstractmethod
    def _stop_runs(self) -> bool:
        """Aborts every run, and returns whether all have ended within `CLOSE_SECONDS`."""

    @abstractmethod
    def _free_registers(self) -> None: ...

    def _view(self, view_id: int) -> QuantizedRank:
        if (found := self._views.get(view_id)) is None:
            raise TensorwayError("the memory that was being quantised has been unmapped")
        return found[0]

    def _memory(self, memory_id: int) -> Memory:
        """For the id of a view, this is the memory that the view reads."""
        _, memory_id = self._views.get(memory_id, (None, memory_id))
        if (memory := self._memories.get(memory_id)) is None:
            raise TensorwayError(f"the worker has not mapped memory {memory_id}")
        return memory

    def _plan(self, plan_id: bytes) -> LoadedPlan[Prepared]:
        if (loaded := self._plans.get(plan_id)) is None:
            raise TensorwayError("the worker has not loaded the plan")
        return loaded

    def _end(self, attempt: int, done: Callable[[RunResult], None], outcome: RunResult) -> None:
        with self._run_ended:
            del self._runs[attempt]
            self._run_ended.notify()
        done(outcome)

    def _in_background(self, work: Callable[[], T], done: Callable[[T | Exception], None]) -> None:
        def run() -> None:
            try:
                result: T | Exception = work()
            except Exception as error:
                result = error
            done(result)

        self._threads.submit(run)
