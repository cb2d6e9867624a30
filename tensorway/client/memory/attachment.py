"""Keeps the agent's record of one rank's memory in step with the user's tensors.

`TensorSet` calls it. The user may replace a tensor's memory at any time, for example with
`module.to()`, so the tensors are read again at each write and pull, and mapped again if they have
moved. Their layout must stay as it was at attach. Old memory is released only after the agent has
confirmed that it maps the new memory.
"""

import secrets
import threading
import time
from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any

from tensorway.client.memory.collect import (
    Fingerprint,
    RankShards,
    check_same_layout,
    check_same_ties,
    collect,
    named_tensors,
)
from tensorway.client.memory.gpu_order import finish_queued_work
from tensorway.client.memory.mapped import AttachOptions, MappedMemory
from tensorway.client.memory.vmm_handles import pass_handles
from tensorway.client.rpc.calls import DEFAULT_TIMEOUT
from tensorway.client.rpc.connection import AgentConnection
from tensorway.core.errors import InputError
from tensorway.core.release import VMM_HANDLES
from tensorway.protos import local_pb2 as pb
from tensorway.protos.convert.layouts import encode_rank_layout
from tensorway.protos.coordinator_pb2 import Rank


class Attachment:
    """One rank, from attach to close. `source` is the `tensors` argument of `Client.attach`."""

    def __init__(
        self, connection: AgentConnection, source: Any, shards: RankShards, options: AttachOptions
    ) -> None:
        # The id's high bits are the time, so that a restarted coordinator can tell which of two
        # attachments is the newer.
        self.id = (time.time_ns() >> 20) << 20 | secrets.randbits(20)
        if VMM_HANDLES not in connection.features:
            options = replace(options, vmm_refusal="the agent's release cannot map VMM memory")
        self.options = options
        self.closed = self.suspended = False
        self._connection = connection
        self._source = dict(source) if isinstance(source, Mapping) else source
        self._layout, self._ties = shards.layout, shards.ties
        self._mapped: MappedMemory | None = MappedMemory(shards, options)
        self._lock = threading.RLock()
        self._fingerprint: Fingerprint | None = None

    @property
    def mapped(self) -> MappedMemory:
        if self.closed or self.suspended or self._mapped is None:
            state = "closed" if self.closed else "suspended: call resume()"
            raise InputError(f"{self.options.label} is {state}")
        return self._mapped

    def attach(self, rank: Rank, timeout: float) -> None:
        mapped = self._mapped = self._pass_handles(self.mapped)
        layout = mapped.shards.narrowed(self.options.snapshot_dtype)
        rank.layout.CopyFrom(encode_rank_layout(layout))
        rank.state.attachment = self.id
        for names in self._ties:
            rank.ties.add(names=names)
        self.finish_queued_work()
        attach = pb.Attach(rank=rank, memory=mapped.message, timeout=timeout)
        call = self._connection.call(pb.ToAgent(attach=attach), mapped.fds)
        try:
            call.reply(timeout + DEFAULT_TIMEOUT, "attach")
        except BaseException:
            self._connection.send(pb.ToAgent(detach=self.id))
            raise

    def refresh(self) -> bool:
        """Read the tensors again, remap them if they have moved, and return whether they had."""
        with self._lock:
            mapped = self.mapped
            if self._is_fixed(mapped):
                return False
            tensors = self._read_source()
            reallocated = mapped.was_reallocated()
            if not reallocated and self._fingerprint and self._fingerprint.matches(tensors):
                return False
            self._fingerprint = None
            shards = self._collect(tensors)
            moved = reallocated or not shards.same_memory(mapped.shards)
            if moved and not self.options.snapshots:
                remapped = self._pass_handles(MappedMemory(shards, self.options, mapped))
                self._remap(remapped, keep_version=False)
            else:
                mapped.shards = shards
            self._fingerprint = Fingerprint(tensors)
            return moved

    def was_replaced(self) -> bool:
        """Return whether the tensors have moved, without remapping them.

        It runs while a copy is being finished. It must not take the lock, because `suspend` may
        hold that while it waits for the same copy.
        """
        mapped, fingerprint = self.mapped, self._fingerprint
        if self._is_fixed(mapped):
            return False
        if mapped.was_reallocated():
            return True
        tensors = self._read_source()
        if fingerprint and fingerprint.matches(tensors):
            return False
        return not self._collect(tensors).same_memory(mapped.shards)

    def check_awake(self) -> None:
        """Refuse to go on if an unversioned rank's memory was replaced under its addresses.

        Such a rank has no `write` or `pull`, at which it could be mapped again.
        """
        if not self.options.versioned and self._mapped is not None and self._mapped.has_slept():
            raise InputError(
                f"the GPU memory of {self.options.label} was freed or replaced while it was "
                "mapped: call suspend() before the engine sleeps, and resume() after it wakes"
            )

    def finish_queued_work(self) -> None:
        finish_queued_work(self.mapped.shards.on_gpu)

    def publish_changes(self) -> None:
        """Copy what `after` changed in the user's arrays into their staged copies.

        Other sets then read the same values as they would if the arrays were mapped directly.
        """
        if self.mapped.is_staged and not self.was_replaced():
            self.mapped.stage_in()
        self.finish_queued_work()

    def check_writable(self, is_copied: Callable[[str], bool]) -> None:
        if (mapped := self._mapped) is not None:
            shards = mapped.shards
            for name in filter(is_copied, map(shards.name_of, shards.read_only())):
                raise InputError(f"tensor {name!r} of {self.options.label} is read-only")

    def deliver(self, names: Container[str] | None) -> None:
        """Make a finished copy of `names`, or of all tensors, visible in the user's arrays."""
        self.check_writable(lambda name: names is None or name in names)
        if (mapped := self._mapped) is not None:
            mapped.stage_out(names)
            mapped.drop_gathered_copies()

    def suspend(self, timeout: float) -> None:
        with self._lock:
            if self.suspended:
                return
            mapped = self.mapped
            mapped.drop_gathered_copies()
            message = pb.ToAgent(suspend=pb.Suspend(attachment=self.id, timeout=timeout))
            self._connection.call(message).reply(timeout + DEFAULT_TIMEOUT, "suspend")
            self.suspended = True
            self._fingerprint = None
            mapped.release(offloading=True)
            if self.options.snapshots:
                mapped.shards = RankShards(self._layout, [])
            else:
                self._mapped = None

    def resume(self, keep_version: bool) -> None:
        with self._lock:
            if self.closed:
                raise InputError(f"{self.options.label} is closed")
            if not self.suspended:
                return
            mapped = MappedMemory(self._collect(self._read_source()), self.options, self._mapped)
            mapped = self._pass_handles(mapped)
            if keep_version and not self.options.snapshots:
                mapped.stage_in()
            finish_queued_work(mapped.shards.on_gpu)
            self._remap(mapped, keep_version)
            self.suspended = False

    def close(self) -> None:
        with self._lock:
            try:
                if not self.closed:
                    self.closed = True
                    self._connection.call(pb.ToAgent(detach=self.id)).reply(
                        DEFAULT_TIMEOUT, "close"
                    )
            finally:
                if self._mapped is not None:
                    self._mapped.release()
                self._mapped = self._source = self._fingerprint = None

    def _is_fixed(self, mapped: MappedMemory) -> bool:
        """Return whether the source is a plain mapping of arrays whose memory cannot change."""
        return isinstance(self._source, dict) and not (
            mapped.shards.can_move or mapped.vmm_addresses
        )

    def _pass_handles(self, mapped: MappedMemory) -> MappedMemory:
        """Return `mapped` once the agent has its VMM handles, or else a staged form of it."""
        if refusal := pass_handles(self._connection, self.id, mapped.vmm_addresses):
            mapped.release()
            return MappedMemory(mapped.shards, replace(self.options, vmm_refusal=refusal))
        return mapped

    def _read_source(self) -> Mapping[str, Any]:
        if self._mapped is not None:
            # Otherwise an FSDP2 module would list its gathered copies in place of its shards.
            self._mapped.drop_gathered_copies()
        return named_tensors(self._source)

    def _collect(self, tensors: Mapping[str, Any]) -> RankShards:
        shards = collect(tensors, self.options.label)
        check_same_layout(self._layout, shards.layout, self.options.label)
        check_same_ties(self._ties, shards.ties, self.options.label)
        return shards

    def _remap(self, mapped: MappedMemory, keep_version: bool) -> None:
        remap = pb.Remap(attachment=self.id, memory=mapped.message, keep_version=keep_version)
        self._connection.call(pb.ToAgent(remap=remap), mapped.fds).reply(DEFAULT_TIMEOUT, "remap")
        if self._mapped is not None:
            self._mapped.release()
        self._mapped = mapped
