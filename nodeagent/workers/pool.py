"""A node's workers: one for each GPU, and one for all of its host devices.

Host devices share a process because they share the machine's memory anyway: a copy between them
then needs no signal between processes.
"""

import asyncio
from collections.abc import Iterator

from tensorway.core.cluster.topology import Node, TransportKind
from tensorway.core.deadlines import Deadlines
from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.system.address import LOOPBACK
from tensorway.nodeagent.config import AgentConfig
from tensorway.nodeagent.hardware.gpus import worker_environment
from tensorway.nodeagent.workers.handle import Supervisor, Worker
from tensorway.protos.convert.values import encode_node
from tensorway.protos.coordinator_pb2 import Ports
from tensorway.protos.worker_pb2 import ToWorker

_TRACE_DEADLINE = 3.0


class WorkerPool:
    def __init__(
        self, node: Node, config: AgentConfig, deadlines: Deadlines, supervisor: Supervisor
    ) -> None:
        self._loop = asyncio.get_running_loop()
        hosts = dict.fromkeys(
            (LOOPBACK, *(m.address or LOOPBACK for m in node.networks if m.inbound))
        )
        access, ports, groups = config.access, config.data_ports, list(_groups(node))
        if ports and len(ports) < len(groups):
            raise InputError(
                f"--data-ports {ports[0]}-{ports[-1]} is too small: node {node.name!r} has "
                f"{len(groups)} workers, and each needs a port"
            )
        tls = () if node.no_tls else (access.tls_cert, access.tls_key, access.tls_ca)
        self._workers = [
            Worker(
                ToWorker.Setup(
                    node=encode_node(node),
                    devices=devices,
                    listen_hosts=hosts,
                    link_timeout=deadlines.silence,
                    token=access.token,
                    data_ports=(ports[0], ports[-1]) if ports else (),
                    tls=filter(None, tls),
                ),
                environment,
                deadlines,
                supervisor,
            )
            for devices, environment in groups
        ]
        self.of = {device: worker for worker in self._workers for device in worker.devices}

    def __iter__(self) -> Iterator[Worker]:
        return iter(self._workers)

    @property
    def ports(self) -> Ports:
        return Ports(ports={name: w.port for name, w in self.of.items() if w.port is not None})

    async def start(self) -> None:
        results = await asyncio.gather(*(each.start() for each in self), return_exceptions=True)
        for result in results:
            if result is not None:
                raise result

    async def stop(self) -> None:
        await asyncio.gather(*(worker.stop() for worker in self))

    async def unmap(self, memory: int) -> None:
        """Returns once every worker that mapped the memory has unmapped it, or has exited."""
        await asyncio.gather(*(worker.unmap(memory) for worker in self))

    # The remaining methods implement telemetry's `Children`, and are called from its threads.

    def counters(self) -> list[dict[str, dict[str, int]]]:
        return [worker.counter_values() for worker in self]

    def start_recording(self) -> None:
        for worker in self:
            self._loop.call_soon_threadsafe(worker.send, ToWorker(record=True))

    def stop_recording(self) -> list[bytes]:
        asked = [asyncio.run_coroutine_threadsafe(_trace_of(each), self._loop) for each in self]
        return [future.result(2 * _TRACE_DEADLINE) for future in asked]


async def _trace_of(worker: Worker) -> bytes:
    try:
        return (await asyncio.wait_for(worker.ask(ToWorker(record=False)), _TRACE_DEADLINE)).trace
    except (TensorwayError, TimeoutError):
        return b""


def _groups(node: Node) -> Iterator[tuple[list[str], dict[str, str]]]:
    """For each worker, its devices and the variables to add to its environment."""
    if hosts := [device.name for device in node.devices if not device.is_gpu]:
        yield hosts, {}
    served = (
        m.address for m in node.networks if node.gpu_transport(m.network) is TransportKind.NCCL
    )
    address = next(served, None) or LOOPBACK
    for device in node.devices:
        if device.is_gpu:
            yield [device.name], worker_environment(node, device, address)
