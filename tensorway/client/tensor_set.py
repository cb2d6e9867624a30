"""One rank's handle on a tensor set."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from tensorway.client.memory.attachment import Attachment
from tensorway.client.memory.gpu_order import mark_queued_work, waiter_for
from tensorway.client.rpc.calls import DEFAULT_TIMEOUT, seconds
from tensorway.client.rpc.connection import Connection
from tensorway.client.rpc.requests import build_copy
from tensorway.client.selection import Selection, selects
from tensorway.client.transfer import Transfer, start_copy
from tensorway.core.arguments import whole_number
from tensorway.core.errors import InputError, TensorwayError, WaitTimeoutError
from tensorway.core.limits import check_name
from tensorway.core.plans.problem import Hints
from tensorway.protos import local_pb2 as pb
from tensorway.protos.requests_pb2 import Request, Tag

log = logging.getLogger(__name__)


class TensorSet:
    """Made by `Client.attach`. Touch a versioned set's shards only inside `write` or `read`."""

    def __init__(
        self,
        connection: Connection,
        attachment: Attachment,
        identity: tuple[str, int, int],
        on_close: Callable[[int], object],
    ) -> None:
        self.name, self.rank, self.world_size = identity
        self.device = attachment.policy.device.name
        self._connection, self._attachment, self._on_close = connection, attachment, on_close
        self._who = attachment.policy.who
        self._pulls: dict[int, tuple[Transfer, Callable[[], object] | None]] = {}
        self._pulling = threading.Lock()
        self._authored: int | None = None  # the last version that this rank wrote whole
        self._intact = False  # and whether the user's arrays still hold it
        self._checked: int | None = None  # the version known to be in the user's current arrays
        self._writer: int | None = None  # the thread inside `write`
        self._events = ThreadPoolExecutor(1, "tensorway-events")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<TensorSet: {self._who}, on {self.device}>"

    @contextlib.contextmanager
    def write(self, version: int, timeout: float | None = DEFAULT_TIMEOUT) -> Iterator[None]:
        """Change the shards inside; they are this rank's part of `version` once the block ends.

        It waits for copies that are reading them, unless the set keeps snapshots, and never for
        other ranks. An exception leaves the set invalid.
        """
        version, timeout = whole_number(version, "a version"), seconds(timeout)
        attachment = self._versioned("write")
        if self._authored is not None and version <= self._authored:
            raise InputError(
                f"versions must rise: {self._who} wrote {self._authored}, "
                f"so it cannot write {version}"
            )
        with contextlib.ExitStack() as stack:
            if not attachment.policy.snapshots:
                bank = stack.enter_context(self._locked(version, timeout))
                self._writer = threading.get_ident()
                stack.callback(setattr, self, "_writer", None)
            self._intact = False
            yield
            if attachment.policy.snapshots:
                bank = stack.enter_context(self._locked(version, timeout))
            attachment.follow()
            attachment.placement.stage_in(bank)
            attachment.finish_queued_work()
        self._authored = self._checked = version
        self._intact = True

    @contextlib.contextmanager
    def read(self, timeout: float | None = DEFAULT_TIMEOUT) -> Iterator[int]:
        """Yields the version that the shards hold; nothing writes to them until the block ends.

        It first waits for this rank's pending pulls. It raises if they hold no whole version.
        """
        attachment, timeout = self._versioned("read"), seconds(timeout)
        if attachment.policy.snapshots:
            if self._authored is None or not self._intact:
                raise TensorwayError(f"{self._who} holds no version: its last write did not end")
            yield self._authored
            return
        until = time.monotonic() + timeout
        for pull, _ in list(self._pulls.values()):
            self._wait_for(pull, max(until - time.monotonic(), 0))
        with self._locked(None, max(until - time.monotonic(), 0)) as version:
            # A copy goes to the memory that was attached, whatever came since.
            if version != self._checked and attachment.follow():
                raise TensorwayError(
                    f"the tensors of {self._who} were replaced, so version {version} is not in them"
                )
            self._checked = version
            try:
                yield version
            finally:
                attachment.finish_queued_work()

    def pull(
        self,
        source: str,
        version: int | None = None,
        *,
        min_version: int | None = None,
        tensors: str | Iterable[str] | None = None,
        after: Callable[[], object] | None = None,
        verify: bool = False,
        hints: Hints | None = None,
    ) -> Transfer:
        """Fill this set from `source`. Every rank calls it, and all get the same version.

        With no `version` it takes the newest, of at least `min_version`, and moves nothing if it
        holds that already. `tensors` names a subset, by name or glob. `after` runs on a thread of
        its own once the bytes are in, before the version can be read.
        """
        attachment = self._versioned("pull")
        if after is not None and not callable(after):
            raise InputError(f"after must be a function, not {after!r}")
        wanted = Selection(self.name).select(tensors)
        request = build_copy(source, [wanted], version, min_version, verify, hints)
        request.pulling_rank, request.hooked = self.rank, after is not None
        attachment.follow()
        attachment.check_writable(lambda name: selects(wanted, name))
        attachment.finish_queued_work()
        with self._pulling:
            transfer = start_copy(self._connection, request)
            self._pulls[transfer._call.id] = transfer, after
        transfer._call.add_done_callback(lambda _: self._pulled(transfer))
        return transfer

    def suspend(self, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """Let running copies end, then unmap the shards, so that their memory can be freed."""
        self._attachment.suspend(seconds(timeout))

    def resume(self, keep_version: bool | None = None) -> None:
        """Read the tensors again and map them. Plans are kept.

        `keep_version` says that the shards hold what they held at `suspend`. By default that is
        assumed of a version that this rank wrote, and not of one that it pulled.
        """
        authored = self._intact and self._checked == self._authored
        self._attachment.resume(authored if keep_version is None else bool(keep_version))

    def select(self, tensors: str | Iterable[str] | None = None, **dims: Any) -> Selection:
        """The same as `client.tensors(name).select`."""
        return Selection(self.name).select(tensors, **dims)

    def ready(self, tag: str, event: Any = None) -> None:
        """This rank's part of the copy tagged `tag` may be read. It does not wait.

        On a GPU that takes effect once `event` completes, or else the work queued so far.
        """
        request = Request(ready=self._tag(tag))
        views = self._attachment.placement.collected.on_gpu
        wait = mark_queued_work(views) if event is None else waiter_for(event)
        if wait is None:
            self._connection.request(request)
        else:
            self._events.submit(self._say_ready, wait, request, tag)

    def arrival(self, tag: str) -> Transfer:
        """Done once the copy tagged `tag` into this set has ended, whoever asked for it.

        Each rank hears of an arrival once. Cancelling stops the waiting, not the copy.
        """
        call = self._connection.request(Request(await_tag=self._tag(tag)))
        return Transfer(
            self._connection, call, f"the arrival of {tag!r} at {self.name}", [self.name]
        )

    def close(self) -> None:
        """Detach. Once it returns, no worker touches the shards."""
        self._on_close(self._attachment.id)
        self._events.shutdown(wait=False, cancel_futures=True)
        with contextlib.suppress(TensorwayError):  # an agent that has gone holds nothing
            self._attachment.close()

    def _say_ready(self, wait: Callable[[], None], request: Request, tag: str) -> None:
        try:
            wait()
            self._connection.request(request)
        except Exception as error:  # nobody waits for this thread, and the copy must not start
            log.error("%s cannot say that %r is ready: %s", self._who, tag, error)

    def _finalize(self, message: pb.Finalize) -> None:
        names = set(message.tensors.names) if message.HasField("tensors") else None
        self._attachment.deliver(names)
        with self._pulling:
            _, after = self._pulls.get(message.pull, (None, None))
        if after is not None:
            if self._attachment.was_replaced():
                raise TensorwayError("its tensors were replaced while the pull was pending")
            after()
            self._attachment.serve_changes()

    def _overwritten(self) -> None:
        """By a copy whose version, from another origin, may have the number of the last one."""
        self._intact, self._checked = False, None

    def _pulled(self, transfer: Transfer) -> None:
        self._intact = False
        if entry := self._pulls.get(transfer._call.id):
            # An `after` may replace the tensors, so they were checked before it ran.
            self._checked = None if entry[1] is None else transfer.result.version
        self._pulls.pop(transfer._call.id, None)

    def _wait_for(self, pull: Transfer, timeout: float) -> None:
        try:
            pull.wait(timeout)
        except TensorwayError as error:
            if not pull.done():
                raise WaitTimeoutError(f"{self._who} cannot be read yet: {error}") from None
        self._pulled(pull)

    def _versioned(self, verb: str) -> Attachment:
        if not self._attachment.policy.versioned:
            raise InputError(f"{self.name} was attached with versioned=False, so it has no {verb}")
        self._attachment.placement  # noqa: B018 - raises if it is closed or suspended
        return self._attachment

    def _tag(self, tag: str) -> Tag:
        check_name(tag, "a tag")
        if self._attachment.closed:
            raise InputError(f"{self._who} is closed")
        return Tag(set=self.name, rank=self.rank, tag=tag)

    @contextlib.contextmanager
    def _locked(self, write: int | None, timeout: float) -> Iterator[int]:
        if self._writer == threading.get_ident():
            raise InputError(f"{self._who} is already inside write, on this thread")
        connection, attachment = self._connection, self._attachment.id
        lock = pb.Lock(attachment=attachment, write=write, timeout=timeout)
        call = connection.call(pb.ToAgent(lock=lock))
        try:
            # The agent keeps the timeout, so a lock is never granted to a client that has left.
            yield call.reply(timeout + connection.deadlines.total, "a lock").number
        except BaseException:
            unlock = pb.ToAgent(abandon=call.id)
            with contextlib.suppress(TensorwayError):
                connection.call(unlock).reply(connection.deadlines.total, "unlock")
            raise
        unlock = pb.ToAgent(unlock=pb.Unlock(attachment=attachment, lock=call.id))
        if write is None:
            connection.send(unlock)
        else:
            connection.call(unlock).reply(DEFAULT_TIMEOUT, "the end of a write")
