"""A child process for long plans, so that cached copies and heartbeats go on meanwhile."""

import contextlib
import socket
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from subprocess import Popen

from tensorway.coordinator.tasks import PlanMade
from tensorway.core.cluster.topology import Topology
from tensorway.core.errors import TensorwayError
from tensorway.core.plans.problem import CopyProblem
from tensorway.core.system.children import connect_to_parent, start_child
from tensorway.planner import CachedPlan, compile_plan
from tensorway.protos.convert.plans import decode_problem, encode_problem
from tensorway.protos.convert.values import decode_error, encode_error
from tensorway.protos.requests_pb2 import Reply
from tensorway.protos.streams.framing import FrameReader, FrameWriter

_PLANNING_DEADLINE = 600.0


class PlanProcess:
    """The child is started for the first long plan, and again if it has died."""

    def __init__(self, post: Callable[[PlanMade], None]) -> None:
        self._post = post
        self._thread = ThreadPoolExecutor(1, "planning")
        self._child: tuple[Popen[bytes], socket.socket] | None = None

    def submit(self, key: bytes, topology: Topology, problem: CopyProblem) -> None:
        self._thread.submit(
            lambda: self._post(PlanMade(key, topology, self._ask(topology, problem)))
        )

    def close(self) -> None:
        if (child := self._child) is not None:
            child[0].kill()
        self._thread.shutdown(cancel_futures=True)
        self._end_child()

    def _ask(self, topology: Topology, problem: CopyProblem) -> CachedPlan | TensorwayError:
        try:
            if self._child is None or self._child[0].poll() is not None:
                self._end_child()
                self._child = start_child("tensorway.coordinator.planning.process")
            sock = self._child[1]
            sock.settimeout(_PLANNING_DEADLINE)
            FrameWriter(sock).send(Reply(payload=encode_problem(topology, problem)))
            reply = _receive(FrameReader(sock))
            if reply.HasField("error"):
                return decode_error(reply.error)
            return CachedPlan.from_bytes(reply.payload)
        except Exception as error:
            self._end_child()
            return TensorwayError(f"the planning process failed: {error!r}")

    def _end_child(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child[0].kill()
            child[0].wait()
            child[1].close()


def _receive(reader: FrameReader) -> Reply:
    return Reply.FromString(reader.read_some()[0][0])


def _serve(sock: socket.socket) -> None:
    reader, writer = FrameReader(sock), FrameWriter(sock)
    with contextlib.suppress(EOFError, OSError):
        while True:
            question = _receive(reader).payload
            try:
                writer.send(Reply(payload=compile_plan(*decode_problem(question)).to_bytes()))
            except Exception as error:
                writer.send(Reply(error=encode_error(error)))


if __name__ == "__main__":
    _serve(connect_to_parent(sys.argv))
