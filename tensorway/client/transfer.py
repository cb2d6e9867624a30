"""`Transfer`, the user's handle on a pull or copy, and `CopyResult`, which says how it ended.

A transfer wraps one pending request. Its reply comes only when no more bytes can move, which is
what makes `done` a safe signal to reuse the memory.
"""

import contextlib
import sys
import threading
import warnings
from collections.abc import Generator
from dataclasses import dataclass, field
from functools import cached_property
from types import FrameType
from typing import Any, NamedTuple

from tensorway.client.rpc.calls import DEFAULT_TIMEOUT, Call, Requester, seconds
from tensorway.core.errors import CancelledError, TensorwayError, WaitTimeoutError
from tensorway.protos import requests_pb2 as pb
from tensorway.protos.convert.values import decode_error

_INSPECT_SECONDS = 0.5
_CANCEL_SECONDS = 0.5
# The packages whose frames lie between the user's line and a wait.
_PLUMBING = "tensorway", "asyncio", "contextlib"


class TransferWarning(UserWarning):
    """A transfer succeeded, but its values may not be what the destination expects."""


class Traffic(NamedTuple):
    """The bytes that one node sent to another over one network."""

    sender: str
    receiver: str
    network: str
    bytes: int


@dataclass(frozen=True)
class CopyResult:
    """How a transfer ended.

    - `destinations` maps each destination's name to its error, or to None if it succeeded.
    - `version` is the version that was delivered, or None for unversioned sets.
    - `bytes` is how much was written to the destinations, and `traffic` lists each hop between
      nodes. If several pulls shared one broadcast, both describe the whole broadcast.
    - `planning_seconds` and `verify_seconds` are the time spent on planning and on checksums.
    - `verified` says whether the checksums matched, and is None if none were compared.
    - `warnings` has the text of each `TransferWarning`.
    """

    destinations: dict[str, TensorwayError | None]
    version: int | None = None
    bytes: int = 0
    traffic: list[Traffic] = field(default_factory=list)
    planning_seconds: float = 0.0
    verify_seconds: float = 0.0
    verified: bool | None = None
    warnings: list[str] = field(default_factory=list)


class Transfer:
    """A pull or copy that runs in the background. Call `wait`, or `await` it, for its result."""

    def __init__(
        self, requester: Requester, call: Call, label: str, destinations: list[str]
    ) -> None:
        self._requester, self._call = requester, call
        self._label, self._destinations = label, destinations
        self._has_warned = threading.Lock()  # taken for good by the first thread that warns

    def __repr__(self) -> str:
        return f"<Transfer: {self._label}, {'done' if self.done() else 'pending'}>"

    def done(self) -> bool:
        """Return whether it has ended, by success, failure or cancel. If so, no more bytes move."""
        return self._call.done()

    def wait(self, timeout: float | None = DEFAULT_TIMEOUT) -> CopyResult:
        """Wait up to `timeout` seconds for the end, and return the `CopyResult`.

        It raises if any destination failed. At the timeout it raises a `WaitTimeoutError` that says
        what the transfer is waiting for, and the transfer keeps running. The first wait to see
        the end issues the transfer's warnings.
        """
        timeout = seconds(timeout)
        if not self._call.wait(timeout):
            self._raise_if_pending(timeout)
        self._warn()
        self._raise_failures()
        return self.result

    def cancel(self) -> None:
        """Ask the transfer to stop, and wait up to half a second for it to do so.

        Check `done` before you reuse the memory.
        """
        if not self.done():
            self._requester.notify(pb.Request(cancel=self._call.id))
            self._call.wait(_CANCEL_SECONDS)

    def progress(self) -> tuple[int, int]:
        """Return the bytes written so far, and the total. Both are 0 until the copy starts."""
        progress = self._inspect()
        if self.done():
            return self.result.bytes, self.result.bytes
        return progress.written, progress.total

    @cached_property
    def result(self) -> CopyResult:
        """The `CopyResult`, once the transfer is done. Unlike `wait`, it raises no failure."""
        if not self.done():
            raise TensorwayError(f"{self._label} is not done")
        reply = self._call.result()
        if not reply.HasField("result"):
            error = decode_error(reply.error) if reply.HasField("error") else None
            return CopyResult(dict.fromkeys(self._destinations, error))
        ended, each = reply.result, reply.result.destinations
        errors = (decode_error(d.error) if d.HasField("error") else None for d in each)
        return CopyResult(
            dict(zip(self._destinations, errors, strict=True)),
            max((d.version for d in each if d.HasField("version")), default=None),
            ended.bytes,
            [Traffic(hop.sender, hop.receiver, hop.network, hop.bytes) for hop in ended.traffic],
            ended.planning_seconds,
            ended.verify_seconds,
            ended.verified if ended.HasField("verified") else None,
            self._warnings(),
        )

    def __await__(self) -> Generator[Any, None, CopyResult]:
        if not (yield from self._call.wait_async(DEFAULT_TIMEOUT).__await__()):
            raise WaitTimeoutError(f"{self._label} is not done after {DEFAULT_TIMEOUT:g} s")
        return self.wait(0)

    def _raise_if_pending(self, waited: float) -> None:
        reason = self._inspect().waiting_for if waited else ""
        if not self.done():
            message = f"{self._label} is not done after {waited:g} s"
            raise WaitTimeoutError(f"{message}: {reason}" if reason else message)

    def _warnings(self) -> list[str]:
        each = self._call.result().result.destinations
        return list(dict.fromkeys(text for destination in each for text in destination.warnings))

    def _warn(self) -> None:
        """Issue the warnings of a transfer that is done, unless that has happened already."""
        if self._has_warned.acquire(blocking=False):
            for text in self._warnings():
                warnings.warn(text, TransferWarning, stacklevel=_user_stack_level())

    def _inspect(self) -> pb.Progress:
        if not self.done():
            with contextlib.suppress(TensorwayError):
                call = self._requester.request(pb.Request(inspect=self._call.id))
                return call.reply(_INSPECT_SECONDS, "inspect").progress
        return pb.Progress()

    def _raise_failures(self) -> None:
        failed = {name: e for name, e in self.result.destinations.items() if e is not None}
        if not failed:
            return
        kinds = {type(error) for error in failed.values()}
        if kinds == {CancelledError}:
            raise CancelledError(f"{self._label} was cancelled")
        kind = kinds.pop() if len(kinds) == 1 else TensorwayError
        if len(self._destinations) == 1:
            raise kind(f"{self._label} failed: {next(iter(failed.values()))}")
        causes = "; ".join(f"{name}: {error}" for name, error in list(failed.items())[:4])
        raise kind(f"{self._label} failed for {len(failed)} of its destinations. {causes}")


def start_copy(requester: Requester, request: pb.Copy) -> Transfer:
    names = [destination.set for destination in request.destinations]
    target = names[0] if len(names) == 1 else f"{len(names)} sets"
    verb = "pull" if request.HasField("pulling_rank") else "copy"
    label = f"the {verb} of {request.source.set} to {target}"
    if _is_empty(request):
        call = Call()
        call.finish(pb.Reply())
    else:
        call = requester.request(pb.Request(copy=request))
    return Transfer(requester, call, label, names)


def _user_stack_level() -> int:
    """Return the `stacklevel` at which the caller's warning points to the user's own line."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").split(".")[0] in _PLUMBING:
        frame, level = frame.f_back, level + 1
    return level


def _is_empty(request: pb.Copy) -> bool:
    """Return whether the copy can be finished here, without asking the coordinator.

    That is so if every side selects an empty list of the same dimension, and there is no tag that a
    rank might wait for.
    """
    empty = [
        {each.dim for each in side.dims if each.HasField("indices") and not each.indices}
        for side in (request.source, *request.destinations)
    ]
    return bool(request.destinations and set.intersection(*empty)) and not (
        request.tag or request.more_parts
    )
