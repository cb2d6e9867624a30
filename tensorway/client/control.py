"""A direct gRPC session with the coordinator, for the command line and the benchmarks.

Unlike a `Client`, it needs no agent on this machine, and cannot attach tensors. It sends
heartbeats, and fails all pending requests if the coordinator goes silent.
"""

import contextlib
import json
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Self

import grpc

from tensorway.client.rpc.calls import Call, Calls
from tensorway.client.rpc.requests import build_copy
from tensorway.client.transfer import Transfer, start_copy
from tensorway.core.cluster.topology import Topology
from tensorway.core.deadlines import Deadlines
from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.plans.problem import Hints
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import Address
from tensorway.core.tensors.layout import SetLayout
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.layouts import decode_set_layout
from tensorway.protos.convert.values import decode_topology
from tensorway.protos.coordinator_pb2_grpc import CoordinatorStub
from tensorway.protos.requests_pb2 import NodeCall, Reply, Request
from tensorway.protos.streams.grpc_channels import call_metadata, open_channel, rpc_error

_ANSWER_SECONDS = 60.0
_RETRY_SECONDS = 0.1


class ProcessTrace(NamedTuple):
    label: str
    # Add this to a reading of the process's monotonic clock to get the coordinator's time.
    clock_offset_ns: int
    data: bytes


class CoordinatorSession:
    """One session. When it ends, the agents release whatever its jobs still hold."""

    def __init__(self, address: Address, access: Credentials, timeout: float = 5.0) -> None:
        self._address = address
        self._calls = Calls()
        self._outbox: queue.SimpleQueue[pb.Report | None] = queue.SimpleQueue()
        self._channel, self._deadlines = _open_channel_with_retries(address, access, timeout)
        self._unanswered_heartbeats = 0
        stub = CoordinatorStub(self._channel)
        self._stream = stub.Session(self._batches(), metadata=call_metadata(access))
        self._thread = threading.Thread(target=self._read, name="tensorway-control", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._end(TensorwayError("the session with the coordinator is closed"))
        self._channel.close()
        self._thread.join(_ANSWER_SECONDS)

    def request(self, request: Request) -> Call:
        call = self._calls.open()
        request.id = call.id
        self.notify(request)
        return call

    def notify(self, request: Request) -> None:
        self._outbox.put(pb.Report(request=request))

    def topology(self) -> Topology:
        return decode_topology(self._ask(Request(topology=True)).topology)

    def describe(self, name: str) -> SetLayout:
        return decode_set_layout(self._ask(Request(describe=name)).layout)

    def status(self) -> dict[str, Any]:
        return json.loads(self._ask(Request(status=True)).payload)

    def copy(
        self,
        source: str,
        destinations: Sequence[str],
        hints: Hints | None = None,
        verify: bool = False,
    ) -> Transfer:
        """Start a copy that moves every byte, even to a destination that holds the version."""
        request = build_copy(source, destinations, verify=verify, hints=hints)
        request.always_move = True
        return start_copy(self, request)

    def start_node_call(self, node: str, payload: bytes) -> Future[bytes]:
        """Send `payload` to a node's agent through the coordinator. The future holds its answer."""

        def pass_on_reply(_: object) -> None:
            try:
                answer.set_result(call.reply(0, node).payload)
            except TensorwayError as error:
                answer.set_exception(error)

        answer: Future[bytes] = Future()
        answer.set_running_or_notify_cancel()
        call = self.request(Request(node_call=NodeCall(node=node, payload=payload)))
        call.add_done_callback(pass_on_reply)
        return answer

    def trace(self, duration_ms: float) -> list[ProcessTrace]:
        call = self.request(Request(trace_ms=max(round(duration_ms), 1)))
        traces = call.reply(duration_ms / 1000 + _ANSWER_SECONDS, "trace").traces
        return [ProcessTrace(p.label, p.clock_offset_ns, p.data) for p in traces.processes]

    def _ask(self, request: Request) -> Reply:
        return self.request(request).reply(_ANSWER_SECONDS, str(request.WhichOneof("kind")))

    def _batches(self) -> Iterator[pb.Upstream]:
        """Yield the outgoing messages for gRPC to send, and heartbeats while there are none."""
        next_heartbeat = time.monotonic()
        while self._calls.ended is None:
            try:
                report = self._outbox.get(timeout=max(next_heartbeat - time.monotonic(), 0))
            except queue.Empty:
                next_heartbeat = time.monotonic() + self._deadlines.heartbeat
                report = self._heartbeat()
            if report is not None:
                yield pb.Upstream(reports=[report])

    def _heartbeat(self) -> pb.Report:
        self._unanswered_heartbeats += 1
        if self._unanswered_heartbeats * self._deadlines.heartbeat > self._deadlines.stall:
            self._end(TensorwayError(f"the coordinator at {self._address} has stopped answering"))
        return pb.Report(heartbeat=pb.Heartbeat())

    def _read(self) -> None:
        with contextlib.suppress(grpc.RpcError):
            for batch in self._stream:
                self._unanswered_heartbeats = 0
                for command in batch.commands:
                    if command.HasField("reply"):
                        self._calls.answer(command.reply)
        self._end(TensorwayError(f"lost the coordinator at {self._address}"))

    def _end(self, error: TensorwayError) -> None:
        self._calls.refuse_more(error)
        self._outbox.put(None)
        self._calls.fail(self._calls.pending(), self._calls.ended or error)


def _open_channel_with_retries(
    address: Address, access: Credentials, timeout: float
) -> tuple[grpc.Channel, Deadlines]:
    """Wait until the coordinator answers, and return the channel and the cluster's deadlines."""
    until = time.monotonic() + timeout
    while True:
        channel = open_channel(address, access)
        try:
            answer = CoordinatorStub(channel).DescribeNode(
                pb.DescribeNodeRequest(),
                metadata=call_metadata(access),
                timeout=max(until - time.monotonic(), 1.0),
            )
        except grpc.RpcError as failure:
            channel.close()
            error = rpc_error(failure, address)
            if isinstance(error, InputError) or time.monotonic() > until:
                raise error from None
            time.sleep(_RETRY_SECONDS)
        else:
            return channel, Deadlines(answer.deadline)
