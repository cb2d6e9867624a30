"""The GPU backend's entry point. `backends.interface` documents its public methods.

One instance serves one GPU, in a process that has the variables from `worker_environment`. It
builds tables and checksums on background threads, and hands each run to the engine.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from tensorway.backends.base import CLOSE_SECONDS, BaseBackend
from tensorway.backends.gpu.assembly import PreparedProgram
from tensorway.backends.gpu.device import measuring
from tensorway.backends.gpu.device.checksums import checksum_regions
from tensorway.backends.gpu.device.gpu import CudaDevice
from tensorway.backends.gpu.device.mappings import GpuMappings
from tensorway.backends.gpu.device.tables import build_tables
from tensorway.backends.gpu.engine import GpuEngine
from tensorway.backends.gpu.nccl.communicator import load_nccl
from tensorway.backends.gpu.run import GpuRun
from tensorway.backends.gpu.steps.base import RunState
from tensorway.backends.interface import BackendConfig
from tensorway.backends.kernel.build import MappedRank
from tensorway.backends.kernel.quantized import QuantizedRank
from tensorway.backends.transport import DataTransport
from tensorway.core.cluster.topology import DeviceId
from tensorway.core.plans.peer_reads import with_peer_sources
from tensorway.core.plans.program import NodePlan
from tensorway.core.plans.run import Run, RunResult
from tensorway.core.tensors.layout import RankLayout
from tensorway.core.tensors.memory_map import MemoryMap
from tensorway.core.tensors.region import Region


class GpuBackend(BaseBackend[MappedRank, PreparedProgram]):
    def __init__(self, config: BackendConfig, transport: DataTransport) -> None:
        (name,) = config.devices
        device = config.node.device(name)
        self._device, self._lease = DeviceId(config.node.name, name), config.lease
        self._gpu = CudaDevice(device.uuid, device.registers)
        load_nccl()
        self._engine = GpuEngine(self._gpu, self._device, config, transport)
        super().__init__(transport, self._engine.context.threads)
        self._mappings = GpuMappings(device.uuid)
        self._checksumming = threading.Lock()
        self._measuring = threading.Lock()
        self._unmapping = threading.Lock()

    def map(
        self, memory_id: int, layout: RankLayout, memory: MemoryMap, fds: Sequence[int]
    ) -> None:
        self.unmap(memory_id)
        self._gpu.bind()
        self._memories[memory_id] = self._mappings.map(layout, memory, fds)

    def load(self, plan_id: bytes, plan: NodePlan) -> None:
        """Keeps only this GPU's program, and none if it has no steps, as when peers read it."""
        own = tuple(
            with_peer_sources(plan, number)
            for number, program in enumerate(plan.programs)
            if program.device == self._device and len(program.steps)
        )
        super().load(plan_id, replace(plan, programs=own))

    def start(self, run: Run, done: Callable[[RunResult], None]) -> None:
        state = RunState(self._gpu, self._device, run, self._lease)
        active = self._runs[run.attempt] = GpuRun(self._engine.context, state)
        self._engine.add(active, partial(self._end, run.attempt, done))
        try:
            self._prepare(run, lambda made: self._engine.call_soon(partial(active.begin, made)))
        except Exception as error:
            self._engine.call_soon(partial(active.begin, error))

    def _prepare(
        self, run: Run, ready: Callable[[PreparedProgram | Exception | None], None]
    ) -> None:
        """Gives `ready` this GPU's program with its tables, or None if the plan has none for it."""
        loaded = self._plan(run.plan_id)
        if not loaded.plan.programs:
            return ready(None)
        (program,) = loaded.plan.programs
        bound = [(each.set_name, each.rank) for each in program.bindings]
        key = frozenset((rank, run.memories[rank]) for rank in bound)
        if key in loaded.prepared:
            return ready(loaded.prepared[key])
        ranks = [self._rank(run.memories[rank]) for rank in bound]

        def build() -> PreparedProgram:
            self._gpu.bind()
            tables = build_tables(self._gpu, loaded.plan, ranks, run)
            return loaded.prepared.setdefault(key, PreparedProgram(program, tables, ranks))

        return self._in_background(build, ready)

    def _release(self, memory: MappedRank) -> None:
        self._gpu.bind()
        with self._unmapping:
            self._mappings.unmap(memory)

    def _checksums(self, memory_id: int, regions: Sequence[Region]) -> list[int]:
        self._gpu.bind()
        with self._checksumming:
            return checksum_regions(self._gpu, regions, partial(self._using, memory_id))

    def _rank(self, memory_id: int) -> MappedRank:
        return self._view(memory_id) if memory_id in self._views else self._memory(memory_id)

    def _make_view(self, memory_id: int, recipe: RankLayout) -> QuantizedRank:
        self._gpu.bind()
        allocate = partial(measuring.allocate, self._gpu)
        return QuantizedRank.of(self._rank(memory_id), recipe, allocate)

    def _measure(self, view: QuantizedRank, memory_id: int) -> bytes:
        self._gpu.bind()
        with self._measuring:
            return measuring.measure(self._gpu, view, partial(self._using, memory_id))

    def _replace_partial_scales(self, view: QuantizedRank, scales: bytes) -> None:
        self._gpu.bind()
        with self._measuring:
            measuring.replace_partial_scales(self._gpu, view, scales)

    @contextlib.contextmanager
    def _using(self, memory_id: int) -> Iterator[MappedRank]:
        """Keeps a memory mapped. Unlike a run, a checksum may be under way when `unmap` comes."""
        with self._unmapping:
            yield self._rank(memory_id)

    def _stop_runs(self) -> bool:
        return self._engine.close(CLOSE_SECONDS)

    def _free_registers(self) -> None:
        self._gpu.bind()
        self._gpu.close()
