"""The host backend's entry point. `backends.interface` documents its public methods.

One instance serves all the host devices of a node. It prepares a plan at its first run on a set of
memories (`prepared`), and gives each run to a `HostRun` (`run`), whose lanes move the chunks.
"""

from collections.abc import Callable, Sequence
from functools import partial

from tensorway.backends.base import CLOSE_SECONDS, BaseBackend, LoadedPlan
from tensorway.backends.host import measuring
from tensorway.backends.host.copiers import CopierPool
from tensorway.backends.host.memory import HostRegisters, MappedSegments
from tensorway.backends.host.prepared import PreparedPlan
from tensorway.backends.host.run import SMALL_COPY, HostContext, HostRun
from tensorway.backends.interface import BackendConfig
from tensorway.backends.kernel.build import MappedRank
from tensorway.backends.kernel.quantized import QuantizedRank
from tensorway.backends.threads import ThreadPool
from tensorway.backends.transport import DataTransport
from tensorway.core.plans.run import Run, RunResult
from tensorway.core.tensors.layout import RankLayout
from tensorway.core.tensors.memory_map import MemoryMap
from tensorway.core.tensors.region import Region


class HostBackend(BaseBackend[MappedSegments, PreparedPlan]):
    def __init__(self, config: BackendConfig, transport: DataTransport) -> None:
        threads = ThreadPool("host")
        super().__init__(transport, threads)
        self._devices = config.devices
        registers = {
            name: HostRegisters(config.node.device(name).registers) for name in config.devices
        }
        self._context = HostContext(
            registers, transport, threads, CopierPool(threads), config.lease
        )
        for each in registers.values():
            threads.submit(each.fault_in)

    def map(
        self, memory_id: int, layout: RankLayout, memory: MemoryMap, fds: Sequence[int]
    ) -> None:
        mapped = MappedSegments(layout, memory, fds)
        self.unmap(memory_id)
        self._memories[memory_id] = mapped
        self._threads.submit(mapped.fault_in)

    def start(self, run: Run, done: Callable[[RunResult], None]) -> None:
        active = self._runs[run.attempt] = HostRun(
            self._context, run, partial(self._end, run.attempt, done)
        )
        loaded = self._plans.get(run.plan_id)
        prepared = loaded.prepared.get(frozenset(run.memories.items())) if loaded else None
        begin = partial(
            active.begin, lambda: prepared or self._prepare(loaded or self._plan(run.plan_id), run)
        )
        # A small local copy that is already prepared is done here, before `start` returns.
        if prepared and not prepared.lanes and prepared.copied_bytes * run.pages <= SMALL_COPY:
            begin()
            return
        try:
            self._threads.submit(begin)
        except RuntimeError as error:
            self._end(run.attempt, done, RunResult(error, {}, 0))

    def _prepare(self, loaded: LoadedPlan[PreparedPlan], run: Run) -> PreparedPlan:
        prepared = PreparedPlan(
            loaded.plan, self._devices, lambda *rank: self._rank(run.memories[rank]), run
        )
        loaded.prepared[frozenset(run.memories.items())] = prepared
        return prepared

    def _release(self, memory: MappedSegments) -> None:
        memory.close()

    def _checksums(self, memory_id: int, regions: Sequence[Region]) -> list[int]:
        memory, sums = self._memory(memory_id), []
        for region in regions:
            with memory.using():
                sums.append(measuring.checksum_of(self._rank(memory_id), region))
        return sums

    def _rank(self, memory_id: int) -> MappedRank:
        return self._view(memory_id) if memory_id in self._views else self._memory(memory_id).rank

    def _make_view(self, memory_id: int, recipe: RankLayout) -> QuantizedRank:
        return QuantizedRank.of(self._rank(memory_id), recipe, measuring.allocate)

    def _measure(self, view: QuantizedRank, memory_id: int) -> bytes:
        with self._memory(memory_id).using():
            return measuring.measure(view, self._context.copiers)

    def _replace_partial_scales(self, view: QuantizedRank, scales: bytes) -> None:
        measuring.replace_partial_scales(view, scales)

    def _stop_runs(self) -> bool:
        for attempt in list(self._runs):
            self.abort(attempt)
        with self._run_ended:
            return self._run_ended.wait_for(lambda: not self._runs, CLOSE_SECONDS)

    def _free_registers(self) -> None:
        for registers in self._context.registers.values():
            registers.close()
