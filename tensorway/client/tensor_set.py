"""`TensorSet`, the user's handle on one rank of a set.

The agent owns the rank's locks and knows which version its mapped memory holds. This module asks
for those locks, and checks what only the client can know: that the user's tensors still use that
memory.
"""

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
from tensorway.client.rpc.connection import AgentConnection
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
    """One rank of a set, returned by `Client.attach`.

    It has the attributes `name`, `rank`, `world_size` and `device`. In a versioned set, change the
    tensors only inside `write`, and use pulled values only inside `read`. A `with` block closes the
    set at its end.
    """

    def __init__(
        self,
        connection: AgentConnection,
        attachment: Attachment,
        identity: tuple[str, int, int],
        on_close: Callable[[int], object],
    ) -> None:
        self.name, self.rank, self.world_size = identity
        self.device = attachment.options.device.name
        self._connection, self._attachment, self._on_close = connection, attachment, on_close
        self._label = attachment.options.label
        self._pulls: dict[int, tuple[Transfer, Callable[[], object] | None]] = {}
        self._pulls_lock = threading.Lock()
        # The last version whose `write` finished on this rank, and whether the user's arrays still
        # hold it.
        self._last_written: int | None = None
        self._holds_last_written = False
        # The version that is known to be in the arrays that the user has now.
        self._confirmed_version: int | None = None
        self._writing_thread: int | None = None  # the thread inside `write`
        self._ready_executor = ThreadPoolExecutor(1, "tensorway-events")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<TensorSet: {self._label}, on {self.device}>"

    @contextlib.contextmanager
    def write(self, version: int, timeout: float | None = DEFAULT_TIMEOUT) -> Iterator[None]:
        """Change the tensors inside this block, to publish them as `version` when it ends.

        Versions must rise, and one exists once every rank has written it. Entering the block waits
        up to `timeout` seconds for copies that are reading the tensors. A set with snapshots
        instead waits at the block's end, for a free snapshot. It never waits for other ranks. After
        an exception inside the block, the tensors hold no version until the next `write`.
        """
        version, timeout = whole_number(version, "a version"), seconds(timeout)
        attachment = self._versioned_attachment("write")
        if self._last_written is not None and version <= self._last_written:
            raise InputError(
                f"versions must rise: {self._label} wrote {self._last_written}, "
                f"so it cannot write {version}"
            )
        with contextlib.ExitStack() as stack:
            if not attachment.options.snapshots:
                buffer = stack.enter_context(self._locked(version, timeout))
                self._writing_thread = threading.get_ident()
                stack.callback(setattr, self, "_writing_thread", None)
            self._holds_last_written = False
            yield
            if attachment.options.snapshots:
                buffer = stack.enter_context(self._locked(version, timeout))
            attachment.refresh()
            attachment.mapped.stage_in(buffer)
            attachment.finish_queued_work()
        self._last_written = self._confirmed_version = version
        self._holds_last_written = True

    @contextlib.contextmanager
    def read(self, timeout: float | None = DEFAULT_TIMEOUT) -> Iterator[int]:
        """Use the tensors inside this block. It yields their version, and no copy changes them.

        It first waits up to `timeout` seconds for this rank's pending pulls. It raises a
        `TensorwayError` if the tensors hold no complete version, as after a failed pull.
        """
        attachment, timeout = self._versioned_attachment("read"), seconds(timeout)
        if attachment.options.snapshots:
            if self._last_written is None or not self._holds_last_written:
                raise TensorwayError(
                    f"{self._label} holds no version: its last write did not finish"
                )
            yield self._last_written
            return
        until = time.monotonic() + timeout
        for pull, _ in list(self._pulls.values()):
            self._wait_for(pull, max(until - time.monotonic(), 0))
        with self._locked(None, max(until - time.monotonic(), 0)) as version:
            # A copy fills the memory that was mapped at the time. If the user has replaced the
            # tensors since, the new ones do not hold the version.
            if version != self._confirmed_version and attachment.refresh():
                raise TensorwayError(
                    f"the tensors of {self._label} were replaced, "
                    f"so version {version} is not in them"
                )
            self._confirmed_version = version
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
        """Start filling this set from the set named `source`, and return the `Transfer` at once.

        Every rank of this set must call it, and all get the same version.

        - `version` asks for exactly that version. Without it, the pull takes the newest one that is
          at least `min_version`, and copies nothing if this set holds it already. Either way, it
          waits for a version that is yet to be written.
        - `tensors` limits the pull to some tensors, by name or glob.
        - `after` is called on another thread, once the bytes have arrived and before `read` can
          return. If it raises, the pull fails.
        - `verify` compares checksums of the source and the destination.
        - `hints` overrides choices of the planner.
        """
        attachment = self._versioned_attachment("pull")
        if after is not None and not callable(after):
            raise InputError(f"after must be a function, not {after!r}")
        selection = Selection(self.name).select(tensors)
        request = build_copy(source, [selection], version, min_version, verify, hints)
        request.pulling_rank, request.hooked = self.rank, after is not None
        attachment.refresh()
        attachment.check_writable(lambda name: selects(selection, name))
        attachment.finish_queued_work()
        with self._pulls_lock:
            transfer = start_copy(self._connection, request)
            self._pulls[transfer._call.id] = transfer, after
        transfer._call.add_done_callback(lambda _: self._on_pull_done(transfer))
        return transfer

    def suspend(self, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """Wait for running copies, then unmap the tensors so that their memory can be freed.

        Call `resume` once the tensors are back.
        """
        self._attachment.suspend(seconds(timeout))

    def resume(self, keep_version: bool | None = None) -> None:
        """Map the tensors again after `suspend`, wherever they now are. Cached plans stay valid.

        `keep_version` says whether they hold the same values as at `suspend`. By default it is true
        for a version that this rank wrote, and false for one that it pulled.
        """
        holds_own_write = self._holds_last_written and self._confirmed_version == self._last_written
        self._attachment.resume(holds_own_write if keep_version is None else bool(keep_version))

    def select(self, tensors: str | Iterable[str] | None = None, **dims: Any) -> Selection:
        """Return a `Selection` of part of this set. See `Selection.select`."""
        return Selection(self.name).select(tensors, **dims)

    def ready(self, tag: str, event: Any = None) -> None:
        """Announce that the copy tagged `tag` may read this rank's tensors. It does not block.

        On a GPU, the announcement is sent once the torch or CuPy `event` has completed. Without an
        event, it is sent once the work queued so far on the current stream has.
        """
        request = Request(ready=self._tag(tag))
        views = self._attachment.mapped.shards.on_gpu
        wait = mark_queued_work(views) if event is None else waiter_for(event)
        if wait is None:
            self._connection.request(request)
        else:
            self._ready_executor.submit(self._send_ready_after, wait, request, tag)

    def arrival(self, tag: str) -> Transfer:
        """Return a `Transfer` that is done once the copy tagged `tag` into this set has ended.

        Any process may have requested that copy. Each rank can receive an arrival once. Cancelling
        the returned transfer stops the waiting, and does not stop the copy.
        """
        call = self._connection.request(Request(await_tag=self._tag(tag)))
        return Transfer(
            self._connection, call, f"the arrival of {tag!r} at {self.name}", [self.name]
        )

    def close(self) -> None:
        """Detach this rank. Once this returns, no worker touches its tensors."""
        self._on_close(self._attachment.id)
        self._ready_executor.shutdown(wait=False, cancel_futures=True)
        # If the agent has gone, there is nothing left to detach from.
        with contextlib.suppress(TensorwayError):
            self._attachment.close()

    def _send_ready_after(self, wait: Callable[[], None], request: Request, tag: str) -> None:
        try:
            wait()
            self._connection.request(request)
        except Exception as error:
            # No caller can receive this error, so log it. The copy is not started.
            log.error("%s cannot say that %r is ready: %s", self._label, tag, error)

    def _finalize(self, message: pb.Finalize) -> None:
        """Finish a copy into this rank: fill the user's staged arrays, then run `after`."""
        names = set(message.tensors.names) if message.HasField("tensors") else None
        self._attachment.deliver(names)
        with self._pulls_lock:
            _, after = self._pulls.get(message.pull, (None, None))
        if after is not None:
            if self._attachment.was_replaced():
                raise TensorwayError("its tensors were replaced while the pull was pending")
            after()
            self._attachment.publish_changes()

    def _on_overwritten(self) -> None:
        """Forget which version the arrays hold, because a copy has written to them.

        Comparing numbers would not be enough: a version from another origin may have the same one.
        """
        self._holds_last_written, self._confirmed_version = False, None

    def _on_pull_done(self, transfer: Transfer) -> None:
        self._holds_last_written = False
        if entry := self._pulls.get(transfer._call.id):
            # `after` is allowed to replace the tensors. `_finalize` checked them before it ran, so
            # `read` must not check them again.
            self._confirmed_version = None if entry[1] is None else transfer.result.version
        self._pulls.pop(transfer._call.id, None)

    def _wait_for(self, pull: Transfer, timeout: float) -> None:
        try:
            pull.wait(timeout)
        except TensorwayError as error:
            if not pull.done():
                raise WaitTimeoutError(f"{self._label} cannot be read yet: {error}") from None
        self._on_pull_done(pull)

    def _versioned_attachment(self, verb: str) -> Attachment:
        if not self._attachment.options.versioned:
            raise InputError(f"{self.name} was attached with versioned=False, so it has no {verb}")
        self._attachment.mapped  # noqa: B018 - raises if it is closed or suspended
        return self._attachment

    def _tag(self, tag: str) -> Tag:
        check_name(tag, "a tag")
        if self._attachment.closed:
            raise InputError(f"{self._label} is closed")
        self._attachment.check_awake()
        return Tag(set=self.name, rank=self.rank, tag=tag)

    @contextlib.contextmanager
    def _locked(self, write: int | None, timeout: float) -> Iterator[int]:
        """Hold the agent's lock on this rank: to write version `write`, or to read if it is None.

        A write lock yields the number of the buffer to fill (see `MappedMemory`). A read lock
        yields the version.
        """
        if self._writing_thread == threading.get_ident():
            raise InputError(f"{self._label} is already inside write, on this thread")
        connection, attachment = self._connection, self._attachment.id
        lock = pb.Lock(attachment=attachment, write=write, timeout=timeout)
        call = connection.call(pb.ToAgent(lock=lock))
        try:
            # The agent enforces `timeout`, so that it never grants a lock to a client that has
            # stopped waiting. The longer wait here only guards against a silent agent.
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
