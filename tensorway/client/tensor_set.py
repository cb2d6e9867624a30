"""`TensorSet`, the user's handle on one rank of a set.

The agent owns the rank's locks and knows which version its mapped memory holds. This module asks
for those locks, and checks what only the client can know: that the user's tensors still use that
memory.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from tensorway.client.blocks import Actions, Block, Body, Wait
from tensorway.client.locks import BlockLock, Claims
from tensorway.client.memory.attachment import Attachment
from tensorway.client.memory.gpu_order import mark_queued_work
from tensorway.client.memory.prefetched import PrefetchedCopy
from tensorway.client.rpc.calls import DEFAULT_TIMEOUT, seconds
from tensorway.client.rpc.connection import AgentConnection
from tensorway.client.rpc.requests import build_copy
from tensorway.client.rpc.waiting import call_locked
from tensorway.client.selection import Selection, selects
from tensorway.client.tags import ReadyTags
from tensorway.client.transfer import Transfer, start_copy
from tensorway.core.arguments import whole_number
from tensorway.core.errors import InputError, TensorwayError, WaitTimeoutError
from tensorway.core.limits import check_name
from tensorway.core.plans.problem import Hints
from tensorway.protos import local_pb2 as pb
from tensorway.protos.requests_pb2 import Copy, Request, Tag

# How many finished pulls keep their warnings for the next `read`.
_KEPT_WARNINGS = 1024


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
        self._pulls_lock = threading.RLock()
        self._pulls_with_warnings: deque[Transfer] = deque(maxlen=_KEPT_WARNINGS)
        # The last version whose `write` finished on this rank, and whether the user's arrays still
        # hold it.
        self._last_written: int | None = None
        self._holds_last_written = False
        # The version that is known to be in the arrays that the user has now.
        self._confirmed_version: int | None = None
        self._claims: Claims = {}
        self._prefetched = PrefetchedCopy(connection, attachment, identity)
        self._ready_executor = ThreadPoolExecutor(1, "tensorway-events")
        self._ready_tags = ReadyTags(connection, self._label, self._ready_executor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<TensorSet: {self._label}, on {self.device}>"

    def write(self, version: int, timeout: float | None = DEFAULT_TIMEOUT) -> Block[None]:
        """Change the tensors inside this block, to publish them as `version` when it ends.

        Enter it by `with` or `async with`. Versions must rise, and one exists once every rank has
        written it. Entering waits up to `timeout` seconds for this rank's other blocks, and, unless
        the set has snapshots, for copies that are reading the tensors. It never waits for other
        ranks. After an exception inside the block, the tensors hold no version until the next
        `write`.
        """
        return self._block(lambda lock: self._write(lock, version, timeout), writes=True)

    def read(self, timeout: float | None = DEFAULT_TIMEOUT) -> Block[int]:
        """Use the tensors inside this block. It yields their version, and nothing changes them.

        Enter it by `with` or `async with`. It first waits up to `timeout` seconds for this rank's
        pending pulls, and for a running write. It raises a `TensorwayError` if the tensors hold no
        complete version, as after a failed pull.
        """
        return self._block(lambda lock: self._read(lock, timeout), writes=False)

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
        _check_after(after)
        selection = Selection(self.name).select(tensors)
        request = build_copy(source, [selection], version, min_version, verify, hints)
        kept_after = self._prefetched.offer_to(request)
        after = kept_after if after is None else after
        request.pulling_rank, request.hooked = self.rank, after is not None
        attachment.refresh()
        attachment.check_writable(lambda name: selects(selection, name))
        attachment.finish_queued_work()
        transfer = call_locked(self._pulls_lock, self._start_pull, request, after)
        transfer._call.add_done_callback(lambda _: self._on_pull_done(transfer))
        return transfer

    def prefetch(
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
        """Start fetching a version into host memory beside this set, and return the `Transfer`.

        A later `pull` of that version is then a local copy. The set's own tensors are not touched,
        so they may be read or suspended meanwhile. The first call allocates one copy of this rank's
        shards, and each prefetch replaces what the last one brought.

        Every rank must call it. The arguments are those of `pull`, but `after` is not called now.
        Until the next prefetch, it is the `after` of each pull of `source` that has none.
        """
        options = self._attachment.options
        if not options.versioned or options.snapshots:
            how = "snapshots" if options.snapshots else "versioned=False"
            raise InputError(f"{self.name} was attached with {how}, so it has no prefetch")
        _check_after(after)
        selection = Selection(self._prefetched.name).select(tensors)
        request = build_copy(source, [selection], version, min_version, verify, hints)
        request.pulling_rank = self.rank
        call = self._prefetched.start(request, after)
        label = f"the prefetch of {request.source.set} to {self.name}"
        return Transfer(self._connection, call, label, [self.name])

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
        keep = self._holds_own_write() if keep_version is None else bool(keep_version)
        if self._attachment.suspended and not keep:
            self._on_overwritten()
        self._attachment.resume(keep)

    def select(self, tensors: str | Iterable[str] | None = None, **dims: Any) -> Selection:
        """Return a `Selection` of part of this set. See `Selection.select`."""
        return Selection(self.name).select(tensors, **dims)

    def ready(self, tag: str, event: Any = None, *, layer: int | None = None) -> None:
        """Announce that the copy tagged `tag` may read this rank's tensors. It does not block.

        On a GPU, the announcement is sent once the torch or CuPy `event` has completed. Without an
        event, it is sent once the work queued so far on the current stream has. With
        `layer=n`, only the layers up to and including `layers[n]` of that copy are ready.
        """
        self._attachment.check_awake()
        self._ready_tags.announce(
            self._tag(tag), layer, event, self._attachment.mapped.shards.on_gpu
        )

    def withdraw(self, tag: str) -> None:
        """Take back this rank's `ready` for `tag`, and forget an arrival that it has not asked for.

        Once this returns, the tag can be used again. It does not stop a copy that has started.
        """
        self._ready_tags.withdraw(self._tag(tag))

    def arrival(self, tag: str) -> Transfer:
        """Return a `Transfer` that is done once the copy tagged `tag` into this set has ended.

        Any process may have requested that copy. Each rank can receive an arrival once. Cancelling
        the returned transfer stops the waiting, and does not stop the copy.
        """
        self._attachment.check_awake()
        call = self._connection.request(Request(await_tag=self._tag(tag)))
        return Transfer(
            self._connection, call, f"the arrival of {tag!r} at {self.name}", [self.name]
        )

    def close(self) -> None:
        """Detach this rank. Once this returns, no worker touches its tensors."""
        self._on_close(self._attachment.id)
        self._ready_executor.shutdown(wait=False, cancel_futures=True)
        self._ready_tags.close()
        # If the agent has gone, there is nothing left to detach from.
        with contextlib.suppress(TensorwayError):
            self._attachment.close()
        with contextlib.suppress(TensorwayError):
            self._prefetched.close()

    def _block(self, actions: Callable[[BlockLock], Actions[None]], writes: bool) -> Block[Any]:
        def start(is_async: bool) -> tuple[Actions[None], BlockLock]:
            lock = BlockLock(self._connection, self._attachment, self._claims, writes, is_async)
            return actions(lock), lock

        return Block(start)

    def _write(self, lock: BlockLock, version: int, timeout: float | None) -> Actions[None]:
        version, timeout = whole_number(version, "a version"), seconds(timeout)
        attachment = self._versioned_attachment("write")
        self._check_rising(version)
        lock.check_not_inside_write()
        if attachment.options.snapshots:
            yield from lock.take_in_process(timeout)
            self._check_rising(version)  # another write may have ended meanwhile
        else:
            buffer = yield from lock.take_at_agent(version, timeout)
        self._holds_last_written = False
        if not (yield Body(None)):
            yield from lock.abandon()
            return
        try:
            if attachment.options.snapshots:
                buffer = yield from lock.take_at_agent(version, timeout)
            if lock.is_async:
                # The next step runs on another thread, and so on another CUDA stream.
                yield from self._finish_queued_work(lock)
            history = yield from lock.run(lambda: attachment.publish(buffer, version))
        except Exception:
            yield from lock.abandon()
            raise
        # Set these under the lock, because a copy that follows it must be able to reset them.
        self._confirmed_version = version
        self._holds_last_written = True
        yield from lock.unlock(history)
        self._last_written = version

    def _read(self, lock: BlockLock, timeout: float | None) -> Actions[None]:
        attachment, timeout = self._versioned_attachment("read"), seconds(timeout)
        lock.check_not_inside_write()
        if attachment.options.snapshots:
            yield from lock.take_in_process(timeout)
            if not self._holds_own_write():
                raise TensorwayError(
                    f"{self._label} holds no version: its last write did not finish, or it was "
                    "resumed without it"
                )
            yield Body(self._last_written)
            if not attachment.closed and not attachment.suspended:
                # The next write may run on another CUDA stream.
                yield from self._finish_queued_work(lock)
            return
        until = time.monotonic() + timeout
        for pull, _ in self._pulls.copy().values():
            yield from self._wait_for(lock, pull, max(until - time.monotonic(), 0))
        self._warn_of_pulls()
        version = yield from lock.take_at_agent(None, max(until - time.monotonic(), 0))
        # A copy fills the memory that was mapped at the time. If the user has replaced the tensors
        # since, the new ones do not hold the version.
        if version != self._confirmed_version:
            yield from lock.run(lambda: attachment.check_holds(version))
        self._confirmed_version = version
        yield Body(version)
        yield from self._finish_queued_work(lock)
        yield from lock.unlock()

    def _finish_queued_work(self, lock: BlockLock) -> Actions[None]:
        """Wait for the GPU work that is queued on the calling thread's current stream."""
        if (wait := mark_queued_work(self._attachment.mapped.shards.on_gpu)) is not None:
            yield from lock.run(wait)

    def _check_rising(self, version: int) -> None:
        if self._last_written is not None and version <= self._last_written:
            raise InputError(
                f"versions must rise: {self._label} wrote {self._last_written}, "
                f"so it cannot write {version}"
            )

    def _holds_own_write(self) -> bool:
        return self._holds_last_written and self._confirmed_version == self._last_written

    def _start_pull(self, request: Copy, after: Callable[[], object] | None) -> Transfer:
        transfer = start_copy(self._connection, request)
        self._pulls[transfer._call.id] = transfer, after
        return transfer

    def _finalize(self, message: pb.Finalize) -> None:
        """Finish a copy into this rank: fill the user's staged arrays, then run `after`."""
        names = set(message.tensors.names) if message.HasField("tensors") else None
        self._attachment.deliver(names, message.overlapping.names)
        with self._pulls_lock:
            _, after = self._pulls.get(message.pull, (None, None))
        if message.pull:
            if after is None:
                raise TensorwayError("its call to pull was interrupted, so `after` cannot run")
            if self._attachment.was_replaced():
                raise TensorwayError("its tensors were replaced while the pull was pending")
            after()
            self._attachment.publish_changes()

    def _on_overwritten(self) -> None:
        """Forget which version the arrays hold, because they have been overwritten.

        Comparing numbers would not be enough: a version from another origin may have the same one.
        """
        self._holds_last_written, self._confirmed_version = False, None

    def _on_pull_done(self, transfer: Transfer) -> None:
        self._holds_last_written = False
        if entry := self._pulls.get(transfer._call.id):
            # `after` is allowed to replace the tensors. `_finalize` checked them before it ran, so
            # `read` must not check them again.
            self._confirmed_version = None if entry[1] is None else transfer.result.version
            if transfer._warnings():
                self._pulls_with_warnings.append(transfer)
        self._pulls.pop(transfer._call.id, None)

    def _wait_for(self, lock: BlockLock, pull: Transfer, timeout: float) -> Actions[None]:
        yield Wait(pull._call, timeout)
        if not pull.done():
            try:
                yield from lock.run(lambda: pull._raise_if_pending(timeout))
            except WaitTimeoutError as error:
                raise WaitTimeoutError(f"{self._label} cannot be read yet: {error}") from None
        self._on_pull_done(pull)

    def _warn_of_pulls(self) -> None:
        """Issue the warnings of the finished pulls that nobody has waited for."""
        while self._pulls_with_warnings:
            with contextlib.suppress(IndexError):  # another thread took the last one
                self._pulls_with_warnings.popleft()._warn()

    def _versioned_attachment(self, verb: str) -> Attachment:
        if not self._attachment.options.versioned:
            raise InputError(f"{self.name} was attached with versioned=False, so it has no {verb}")
        self._attachment.mapped  # noqa: B018 - raises if it is closed or suspended
        return self._attachment

    def _tag(self, tag: str) -> Tag:
        check_name(tag, "a tag")
        if self._attachment.closed:
            raise InputError(f"{self._label} is closed")
        return Tag(set=self.name, rank=self.rank, tag=tag)


def _check_after(after: object) -> None:
    if after is not None and not callable(after):
        raise InputError(f"after must be a function, not {after!r}")
