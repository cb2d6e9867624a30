"""The agent's side of jobs: starts a loader process for each command, and passes requests to it.

`Agent` calls it, on the agent's loop. Files are read and written in the loader so that they never
block that loop. A loader ends with its command's session, unless the job keeps some of its sets.

Each job message travels inside a `Call` or a `Reply`, which carries its id. That also keeps it from
being empty, which a frame may not be.
"""

import asyncio
import signal
import time
from pathlib import Path

from google.protobuf.message import DecodeError

from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.limits import check_limit
from tensorway.core.system.children import start_child
from tensorway.formats.checkpoints.data_dir import DataDir
from tensorway.nodeagent.aio.frames import FramedSocket
from tensorway.protos import jobs_pb2 as pb
from tensorway.protos.convert.values import decode_error
from tensorway.protos.coordinator_pb2 import Call
from tensorway.protos.requests_pb2 import Reply
from tensorway.protos.streams.replies import AwaitedReplies

MAX_JOBS = 64
DATA_DIR_VARIABLE = "TENSORWAY_JOB_DATA_DIR"
URLS_VARIABLE = "TENSORWAY_JOB_URLS"
_GRACE_SECONDS = 2.0


class JobHost:
    """The loaders of this node."""

    def __init__(self, socket: Path, data_dir: DataDir) -> None:
        self._settings = {
            "TENSORWAY_AGENT": str(socket),
            DATA_DIR_VARIABLE: str(data_dir.root or ""),
            URLS_VARIABLE: "\n".join(data_dir.url_prefixes),
        }
        self._sessions: dict[str, _Loader] = {}
        # Loaders whose command has ended, with the sets that each still holds.
        self._kept_sets: dict[_Loader, set[str]] = {}

    async def call(self, session: str, payload: bytes) -> bytes:
        try:
            request = pb.Request.FromString(payload)
        except DecodeError:
            raise InputError("malformed job request") from None
        if request.HasField("release"):
            return pb.Reply(names=await self._release(request)).SerializeToString()
        if session not in self._sessions:
            check_limit("MAX_JOBS", MAX_JOBS, len(self._sessions) + 1, "jobs on one node")
            self._sessions[session] = _Loader(self._settings)
        loader = self._sessions[session]
        reply = await loader.ask(payload)
        if request.HasField("finish") and self._sessions.get(session) is loader:
            if reply.names:
                self._kept_sets[self._sessions.pop(session)] = set(reply.names)
            else:
                await self.end(session)
        return reply.SerializeToString()

    async def end(self, session: str) -> None:
        """Ends a session: releases the sets that it did not keep, and removes uncommitted files."""
        if loader := self._sessions.pop(session, None):
            await loader.stop()

    async def close(self) -> None:
        loaders = [*self._sessions.values(), *self._kept_sets]
        self._sessions.clear()
        self._kept_sets.clear()
        await asyncio.gather(*(loader.stop() for loader in loaders))

    async def _release(self, request: pb.Request) -> list[str]:
        released: list[str] = []
        for loader, kept in list(self._kept_sets.items()):
            if not loader.alive:
                kept.clear()
            elif wanted := kept.intersection(request.release.names):
                await loader.ask(request.SerializeToString())
                kept -= wanted
                released += wanted
            if not kept and self._kept_sets.pop(loader, None) is not None:
                await loader.stop()
        return released


class _Loader:
    def __init__(self, settings: dict[str, str]) -> None:
        try:
            self._process, sock = start_child("tensorway.nodeagent.jobs.loader", settings)
        except OSError as error:
            raise TensorwayError(f"cannot start the job's loader: {error}") from None
        self._replies = AwaitedReplies[Reply]()
        self._frames = FramedSocket(
            sock, self._on_frame, lambda: self._replies.fail_all("it hung up")
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    async def ask(self, payload: bytes) -> pb.Reply:
        """Waits until the loader answers or dies. The command that asked enforces the deadline."""
        if (answer := await self._exchange(payload)) is None:
            await self._wait(_GRACE_SECONDS)
            raise TensorwayError(f"the job's loader {self._exit_reason()}")
        reply = pb.Reply.FromString(answer.payload)
        if reply.HasField("error"):
            raise decode_error(reply.error)
        return reply

    async def stop(self) -> None:
        self._frames.close()
        try:
            await self._wait(_GRACE_SECONDS)
        finally:
            self._process.kill()
        await self._wait(_GRACE_SECONDS)

    async def _exchange(self, payload: bytes) -> Reply | None:
        """Returns None if the loader's socket closes before it has answered."""
        if self._frames.closed:
            return None
        with self._replies.expect() as (request_id, future):
            self._frames.send(Call(id=request_id, job=payload))
            try:
                return await future
            except TensorwayError:
                return None

    def _on_frame(self, body: bytes, _: list[int]) -> None:
        reply = Reply.FromString(body)
        self._replies.answer(reply.id, reply)

    async def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.alive and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    def _exit_reason(self) -> str:
        status = self._process.returncode
        if status == -signal.SIGKILL:
            return "was killed, perhaps for lack of memory"
        if status == -signal.SIGBUS:
            return "could not read a file: it was cut short, or its disk failed"
        return f"ended with status {status}; see the agent's log"
