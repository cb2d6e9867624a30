"""A client's socket to its agent, and the thread that reads it.

`Client` opens one, and any thread may send on it. If the agent dies or goes silent, every pending
call fails. A copy's call fails only after the other nodes have had time to stop writing.
"""

import contextlib
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable, Sequence

from tensorway.client.rpc.calls import Call, Calls
from tensorway.client.rpc.sender import Sender
from tensorway.core.deadlines import Deadlines
from tensorway.core.errors import CancelledError, InputError, TensorwayError
from tensorway.core.release import FIRST_RELEASE, Release, require_feature
from tensorway.protos import local_pb2 as pb
from tensorway.protos.convert.values import decode_node
from tensorway.protos.requests_pb2 import Reply, Request
from tensorway.protos.streams.framing import FrameReader

_open: weakref.WeakSet["AgentConnection"] = weakref.WeakSet()


class AgentConnection:
    def __init__(
        self, path: str, timeout: float, on_finalize: Callable[[pb.Finalize], None]
    ) -> None:
        self._on_finalize = on_finalize
        self._calls = Calls()
        self._copies: set[Call] = set()  # requests that may be moving bytes
        self._socket = _dial(path, timeout)
        self._reader, self._sender = FrameReader(self._socket), Sender(self._socket)
        try:
            frames = self._reader.read_some()
        except (OSError, EOFError):
            self._socket.close()
            raise TensorwayError(
                f"the agent at {path} did not answer: it may still be waiting for its coordinator"
            ) from None
        welcome = pb.ToClient.FromString(frames[0][0]).welcome
        self.node = decode_node(welcome.node)
        self.features = frozenset(welcome.features)
        self._release = Release(welcome.release or FIRST_RELEASE.number, self.features)
        self.deadlines = Deadlines(welcome.deadline)
        self._socket.settimeout(self.deadlines.give_up)
        self._thread = threading.Thread(
            target=self._read, args=(frames[1:],), name="tensorway-client", daemon=True
        )
        self._thread.start()
        _open.add(self)

    def require(self, feature: str, needed_by: str) -> None:
        """Raises an error that names the node and its release, if the agent lacks the feature."""
        require_feature({self.node.name: self._release}, feature, needed_by)

    def check_open(self) -> None:
        if (error := self._calls.ended) is not None:
            raise type(error)(str(error))

    def call(self, message: pb.ToAgent, fds: Sequence[int] = ()) -> Call:
        call = self.open_call()
        self.start(call, message, fds)
        return call

    def open_call(self) -> Call:
        """With `start`, this is `call` in two steps, for a caller that must record it first."""
        return self._calls.open()

    def start(self, call: Call, message: pb.ToAgent, fds: Sequence[int] = ()) -> None:
        message.id = call.id
        try:
            self.send(message, fds)
        except InputError as error:
            self._calls.fail([call], error)

    def abandon(self, call: Call) -> None:
        """Tells the agent to drop a request and any lock that it took. It may never reply."""
        self.send(pb.ToAgent(abandon=call.id))
        self._calls.fail([call], CancelledError("it was abandoned"))

    def send(self, message: pb.ToAgent, fds: Sequence[int] = ()) -> None:
        self._sender.send(message, fds)

    def request(self, request: Request) -> Call:
        call = self.call(pb.ToAgent(request=request))
        if request.HasField("copy"):
            self._copies.add(call)
            call.add_done_callback(lambda _: self._copies.discard(call))
        return call

    def notify(self, request: Request) -> None:
        self.send(pb.ToAgent(request=request))

    def cancel_copies(self) -> None:
        """Cancels this client's copies, and waits until they stop or the deadline passes."""
        copies = list(self._copies.copy())
        for call in copies:
            self.notify(Request(cancel=call.id))
        until = time.monotonic() + self.deadlines.total
        for call in copies:
            call.wait(max(until - time.monotonic(), 0))

    def close(self) -> None:
        self._calls.refuse_more(InputError("the client is closed"))
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if threading.current_thread() is not self._thread:
            self._thread.join(self.deadlines.total)

    def close_after_fork(self) -> None:
        """Closes a forked child's copy of the socket.

        If it stayed open, the agent would not notice the parent's death.
        """
        self._socket.close()
        self._calls, self._sender = Calls(), Sender(self._socket)
        self._calls.refuse_more(InputError("a client does not survive a fork: connect again"))

    def _read(self, frames: list[tuple[bytes, list[int]]]) -> None:
        with contextlib.suppress(OSError, EOFError):
            while True:
                for body, _ in frames:
                    self._dispatch(pb.ToClient.FromString(body))
                frames = self._next_frames()
        error = TensorwayError(f"the agent of node {self.node.name} has gone")
        self._calls.refuse_more(error)
        self._socket.close()
        copies = self._copies.copy()
        error = self._calls.ended or error
        self._calls.fail([call for call in self._calls.pending() if call not in copies], error)
        if copies:
            # Other nodes are only now being told to stop, so give them time to.
            time.sleep(self.deadlines.drain)
        self._calls.fail(self._calls.pending(), error)

    def _next_frames(self) -> list[tuple[bytes, list[int]]]:
        try:
            return self._reader.read()
        except TimeoutError:
            waiting = select.poll()
            waiting.register(self._socket, select.POLLIN)
            # If data is waiting, this process was paused, and the agent was not silent.
            if not waiting.poll(0):
                self._give_up_on_pending()
            return []

    def _give_up_on_pending(self) -> None:
        pending = self._calls.pending()
        for call in pending:
            # If the agent wakes, this tells it that nobody is waiting for the reply.
            self.send(pb.ToAgent(abandon=call.id))
        silent = f"has not answered for {self.deadlines.give_up:g} s"
        self._calls.fail(pending, TensorwayError(f"the agent of node {self.node.name} {silent}"))

    def _dispatch(self, message: pb.ToClient) -> None:
        match message.WhichOneof("kind"):
            case "reply":
                self._calls.answer(message.reply)
            case "ping":
                if message.ping != self.deadlines.total:
                    self.deadlines.update(message.ping)
                    self._socket.settimeout(self.deadlines.give_up)
                self.send(pb.ToAgent(pong=True))
            case "finalize":
                self._on_finalize(message.finalize)

    def finalized(self, reply: Reply) -> None:
        self.send(pb.ToAgent(finalized=reply))


def _dial(path: str, timeout: float) -> socket.socket:
    """Connects, and until the timeout waits for an agent that is still starting."""
    until = time.monotonic() + timeout
    while True:
        sock = socket.socket(socket.AF_UNIX)
        sock.settimeout(max(timeout, 0.001))
        try:
            sock.connect(path)
        except OSError as error:
            sock.close()
            not_yet = FileNotFoundError | ConnectionRefusedError | BlockingIOError
            if not isinstance(error, not_yet) or time.monotonic() > until:
                reason = error.strerror or error
                raise TensorwayError(f"cannot reach an agent at {path}: {reason}") from None
            time.sleep(0.05)
        else:
            return sock


def _after_fork() -> None:
    for connection in _open:
        connection.close_after_fork()


os.register_at_fork(after_in_child=_after_fork)
