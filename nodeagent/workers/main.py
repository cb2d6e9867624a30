"""The worker process, which runs one backend and carries out its agent's commands.

`handle.Worker` starts it. Every message from the agent renews the lease under which the backend may
write. The process exits as soon as the agent's socket closes.
"""

import contextlib
import json
import logging
import mmap
import os
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from tensorway.backends.factory import make_backend
from tensorway.backends.interface import Backend, BackendConfig, Lease
from tensorway.core.errors import TensorwayError
from tensorway.core.plans.run import Coding, Records, RunResult
from tensorway.core.system.access import Credentials
from tensorway.core.system.children import connect_to_parent
from tensorway.core.tensors.layout import RankLayout
from tensorway.protos import runs_pb2, values_pb2
from tensorway.protos.convert.layouts import decode_rank_layout
from tensorway.protos.convert.plans import decode_node_plan
from tensorway.protos.convert.runs import (
    decode_endpoint,
    decode_memory_map,
    decode_regions,
    decode_run,
)
from tensorway.protos.convert.values import decode_device_id, decode_node, encode_error
from tensorway.protos.streams.framing import FrameReader, FrameWriter, close_all
from tensorway.protos.worker_pb2 import FromWorker, ToWorker
from tensorway.telemetry import counters, tracing
from tensorway.telemetry.logs import set_up_logging

log = logging.getLogger("tensorway.nodeagent.worker")

_AGENT = "agent"  # the kind of data connection that each worker passes on to its agent


class WorkerService:
    _backend: Backend
    _node: str

    def __init__(self, sock: socket.socket) -> None:
        self._reader, self._writer = FrameReader(sock), FrameWriter(sock)
        self._lease = Lease()
        # Mapping can take seconds, so it must not run on the thread that answers pings.
        self._mapper = ThreadPoolExecutor(1, "mapping")
        self._descriptors: dict[int, list[int]] = {}  # of each memory that is about to be mapped
        self._histories: dict[int, NDArray[np.uint8]] = {}  # by memory; a run keeps its own mapped

    def serve(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                for body, fds in self._reader.read():
                    message = ToWorker.FromString(body)
                    self._lease.until = message.lease_until
                    self._carry_out(message, partial(self._dispatch, message, fds))

    def _carry_out(self, message: ToWorker, action: Callable[[], None]) -> None:
        """Calls `action`, and reports an error from it as the outcome of `message`."""
        try:
            action()
        except Exception as error:
            if not isinstance(error, TensorwayError):
                log.exception("a command failed")
            if message.HasField("start"):
                self._finished(message.start.run.attempt, RunResult(error, {}, 0))
            elif message.id:
                self._answer(message.id, error)

    def _dispatch(self, message: ToWorker, fds: list[int]) -> None:
        answer = partial(self._answer, message.id)
        match message.WhichOneof("kind"):
            case "start":
                bound = {(each.set, each.rank): each.memory for each in message.start.memories}
                run = decode_run(message.start.run, bound)
                if run.coding is not None:
                    run = replace(run, coding=Coding(run.coding.base, self._records(message.start)))
                self._backend.start(run, partial(self._finished, run.attempt))
            case "ping":
                self._pong()
            case "abort":
                self._backend.abort(message.abort)
            case "load":
                self._backend.load(message.load.plan_id, decode_node_plan(message.load.plan))
            case "unload":
                self._backend.unload(message.unload)
            case "descriptors":
                self._descriptors.setdefault(message.descriptors, []).extend(fds)
                answer([])
            case "map":
                self._mapper.submit(self._carry_out, message, partial(self._map, message))
            case "unmap":
                self._mapper.submit(self._carry_out, message, partial(self._unmap, message))
            case "checksum":
                regions = decode_regions(message.checksum.regions)
                self._backend.checksum(message.checksum.memory, regions, answer)
            case "measure":
                asked = message.measure
                found = partial(self._answer_scales, message.id)
                self._backend.measure(asked.view, asked.memory, _recipe(asked.recipe), found)
            case "scales":
                replaced = partial(self._answer_scales, message.id)
                view, scales = message.scales.view, message.scales.scales
                self._backend.replace_partial_scales(view, scales, replaced)
            case "record" if message.record:
                tracing.start_recording()
            case "record":
                threading.Thread(
                    target=lambda: answer(tracing.stop_recording()), daemon=True
                ).start()
            case "dial_agent":
                arguments = message, partial(self._dial_agent, message)
                threading.Thread(target=self._carry_out, args=arguments, daemon=True).start()
            case "setup":
                self._node = message.setup.node.name
                self._backend = _make_backend(message.setup, self._lease)
                self._backend.transport.serve(_AGENT, self._accept_agent)
                answer([self._backend.port])

    def _records(self, start: ToWorker.Start) -> dict[tuple[str, int], Records]:
        return {
            (each.set, each.rank): Records(
                self._histories[each.memory],
                list(zip(each.records[::2], each.records[1::2], strict=True)),
            )
            for each in start.memories
            if each.records and each.memory in self._histories
        }

    def _dial_agent(self, message: ToWorker) -> None:
        to, dial = message.dial_agent, self._backend.transport.dial
        peer = decode_device_id(to.device)
        with dial(decode_endpoint(to), peer, _AGENT, self._node.encode()) as sock:
            self._send(FromWorker(answer=FromWorker.Answer(id=message.id)), [sock.fileno()])

    def _accept_agent(self, sock: socket.socket, node: bytes) -> None:
        with sock:
            self._send(FromWorker(agent_connected=node.decode(errors="replace")), [sock.fileno()])

    def _map(self, message: ToWorker) -> None:
        fds = self._descriptors.pop(message.map.memory, [])
        try:
            layout, own = decode_rank_layout(message.map.layout), fds
            if size := message.map.history_size:
                *own, history = fds
                mapped = mmap.mmap(history, size, prot=mmap.PROT_READ)
                self._histories[message.map.memory] = np.frombuffer(mapped, np.uint8)
            self._backend.map(message.map.memory, layout, decode_memory_map(message.map.map), own)
        finally:
            close_all(fds)
        self._answer(message.id, [])

    def _unmap(self, message: ToWorker) -> None:
        close_all(self._descriptors.pop(message.unmap, []))
        self._histories.pop(message.unmap, None)
        self._backend.unmap(message.unmap)
        self._answer(message.id, [])

    def _answer(self, request: int, result: list[int] | bytes | Exception) -> None:
        answer = FromWorker.Answer(id=request)
        if isinstance(result, Exception):
            answer.error.CopyFrom(encode_error(result))
        elif isinstance(result, bytes):
            answer.trace = result
        else:
            answer.numbers.extend(result)
        self._send(FromWorker(answer=answer))

    def _answer_scales(self, request: int, result: bytes | Exception | None) -> None:
        if isinstance(result, Exception):
            self._answer(request, result)
        else:
            self._send(FromWorker(answer=FromWorker.Answer(id=request, scales=result)))

    def _finished(self, attempt: int, outcome: RunResult) -> None:
        error = encode_error(outcome.error) if outcome.error else None
        finished = runs_pb2.Finished(attempt=attempt, error=error, written=outcome.written)
        for (receiver, network), count in outcome.sent.items():
            seconds = outcome.send_seconds.get((receiver, network))
            finished.traffic.add(receiver=receiver, network=network, bytes=count, seconds=seconds)
        self._send(FromWorker(finished=finished))

    def _pong(self) -> None:
        pong = FromWorker.Pong(counters=json.dumps(counters.snapshot()).encode())
        for attempt, (written, moved, waiting_for) in self._backend.progress().items():
            progress = pong.runs.add(attempt=attempt, written=written, moved=moved)
            for node, name in waiting_for:
                progress.waiting_for.add(node=node, name=name)
        self._send(FromWorker(pong=pong))

    def _send(self, message: FromWorker, fds: Sequence[int] = ()) -> None:
        with contextlib.suppress(OSError):  # the agent has gone, and `serve` is about to end
            self._writer.send(message, fds)


@lru_cache(16)
def _recipe(encoded: bytes) -> RankLayout:
    return decode_rank_layout(values_pb2.RankLayout.FromString(encoded))


def _make_backend(setup: ToWorker.Setup, lease: Lease) -> Backend:
    node = decode_node(setup.node)
    set_up_logging(f"{node.name}/{','.join(setup.devices)}")
    token = setup.token if setup.HasField("token") else None
    ports = range(setup.data_ports[0], setup.data_ports[1] + 1) if setup.data_ports else range(0)
    tls = Credentials(None, False, setup.tls[0], setup.tls[1], setup.tls[2]) if setup.tls else None
    config = BackendConfig(
        node,
        tuple(setup.devices),
        tuple(setup.listen_hosts),
        setup.link_timeout,
        token,
        lease,
        ports,
        tls,
    )
    return make_backend(config)


if __name__ == "__main__":
    WorkerService(connect_to_parent(sys.argv)).serve()
    # Exit without waiting for threads: nothing may write to a user's memory once the agent has
    # gone.
    os._exit(0)
