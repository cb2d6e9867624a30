"""Keeps the agent's record of one rank's memory in step with the user's tensors.

`TensorSet` calls it. The user may replace a tensor's memory at any time, for example with
`module.to()`, so the tensors are read again at each write and pull, and mapped again if they have
moved. Their layout must stay as it was at attach. Old memory is released only after the agent has
confirmed that it maps the new memory.

A tensor that is in other memory each time that it is read, such as a copy that a `state_dict` hook
makes, is a temporary. It can be a source, but whatever is copied into it would be lost.
"""

import secrets
import threading
import time
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import replace
from typing import Any

from tensorway.client.memory.changes import Fingerprint, TensorReader
from tensorway.client.memory.collect import (
    RankShards,
    check_same_layout,
    check_same_ties,
    collect,
    narrowed,
    place_in_mesh,
    with_dtypes,
)
from tensorway.client.memory.devices import choose_device
from tensorway.client.memory.gpu_order import finish_queued_work
from tensorway.client.memory.mapped import AttachOptions, MappedMemory
from tensorway.client.memory.vmm_handles import pass_handles
from tensorway.client.rpc.calls import DEFAULT_TIMEOUT
from tensorway.client.rpc.connection import AgentConnection
from tensorway.client.rpc.waiting import call_locked
from tensorway.core.errors import InputError, TensorwayError, listed
from tensorway.core.release import DELTAS, QUANTIZE, VMM_HANDLES
from tensorway.core.tensors.history import History
from tensorway.core.tensors.layout import RankLayout
from tensorway.protos import local_pb2 as pb
from tensorway.protos.convert.layouts import encode_rank_layout
from tensorway.protos.coordinator_pb2 import Rank


class Attachment:
    """One rank, from attach to close. `reader` gave the `tensors`, which have these `shards`."""

    def __init__(
        self,
        connection: AgentConnection,
        reader: TensorReader,
        tensors: Mapping[str, Any],
        shards: RankShards,
        options: AttachOptions,
    ) -> None:
        # The id's high bits are the time, so that a restarted coordinator can tell which of two
        # attachments is the newer.
        self.id = (time.time_ns() >> 20) << 20 | secrets.randbits(20)
        if VMM_HANDLES not in connection.features:
            options = replace(options, vmm_refusal="the agent's release cannot map VMM memory")
        if any(holding.format for holding in shards.layout.holdings):
            connection.require(QUANTIZE, "a Quantized tensor")
        if DELTAS not in connection.features:
            options = replace(options, deltas=False)
        self.options = options
        self.closed = self.suspended = False
        self._connection = connection
        self._reader = reader
        self._layout, self._ties = shards.layout, shards.ties
        self._lock = threading.RLock()
        self._mapped: MappedMemory | None = None
        tensors, shards, self._temporaries = self._find_temporaries(tensors, shards)
        self._mapped = MappedMemory(shards, options, None, bool(self._temporaries))
        needless = self._temporaries or self._is_fixed(self._mapped)
        self._fingerprint = None if needless else Fingerprint(tensors)
        # True from a remap's request to its answer. After an interrupt in between, the agent may
        # have either memory.
        self._remapping = False

    @property
    def layout(self) -> RankLayout:
        return self._layout

    @property
    def ties(self) -> list[tuple[str, ...]]:
        return self._ties

    @property
    def mapped(self) -> MappedMemory:
        if self.closed or self.suspended or self._mapped is None:
            state = "closed" if self.closed else "suspended: call resume()"
            raise InputError(f"{self.options.label} is {state}")
        return self._mapped

    def attach(self, rank: Rank, timeout: float) -> None:
        mapped = self._mapped = self._pass_handles(self.mapped)
        casts = narrowed(self._layout, self.options.snapshot_dtypes)
        rank.layout.CopyFrom(encode_rank_layout(with_dtypes(self._layout, casts)))
        rank.narrowed.names.extend(casts)
        rank.state.attachment = self.id
        for names in self._ties:
            # Tied names are no longer equal in a snapshot that gives them different dtypes.
            for dtype in dict.fromkeys(map(casts.get, names)):
                if len(equal := [name for name in names if casts.get(name) is dtype]) > 1:
                    rank.ties.add(names=equal)
        self.finish_queued_work()
        attach = pb.Attach(rank=rank, memory=mapped.message, timeout=timeout)
        try:
            call = self._connection.call(pb.ToAgent(attach=attach), mapped.fds)
            call.reply(timeout + DEFAULT_TIMEOUT, "attach")
        except BaseException:
            self._connection.send(pb.ToAgent(detach=self.id))
            raise

    def refresh(self) -> None:
        """Before a pull: read the tensors again, and remap them if they have moved."""
        call_locked(self._lock, self._refresh, False)

    def publish(self, buffer: int, version: int) -> History | None:
        """At the end of a write: make the mapped `buffer` hold the tensors' present values."""
        call_locked(self._lock, self._refresh, True)
        history = self.mapped.publish(buffer, version)
        self.finish_queued_work()
        return history

    def check_holds(self, version: int) -> None:
        """Before a read: raise unless the tensors are in the memory that holds `version`."""
        if self.was_replaced():
            self.refresh()
            raise TensorwayError(
                f"the tensors of {self.options.label} were replaced, "
                f"so version {version} is not in them"
            )

    def was_replaced(self) -> bool:
        """Return whether any tensor but a temporary has moved, without remapping them.

        It runs while a copy is being finished. It must not take the lock, because `suspend` may
        hold that while it waits for the same copy.
        """
        mapped, fingerprint = self.mapped, self._fingerprint
        if self._is_fixed(mapped):
            return False
        if self._remapping or mapped.was_reallocated():
            return True
        tensors = self._read_source()
        if fingerprint and fingerprint.matches(tensors):
            return False
        return not self._collect(tensors).moved_from(mapped.shards) <= self._temporaries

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
        if lost := sorted(filter(is_copied, self._temporaries)):
            raise InputError(
                f"tensors {listed(lost)} of {self.options.label} are new copies each time that its "
                "state_dict() or function is called, so values written to them would be lost: "
                "leave them out with `tensors`, or attach the model's own tensors in a mapping"
            )

    def deliver(self, names: Container[str] | None, overlapping: Iterable[str]) -> None:
        """Make a finished copy of `names`, or of all tensors, visible in the user's arrays."""
        self.check_writable(lambda name: names is None or name in names)
        if (mapped := self._mapped) is not None:
            mapped.stage_out(names, overlapping)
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
            self._reader.forget()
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
            shards = self._collect(tensors := self._read_source())
            _, shards, self._temporaries = self._find_temporaries(tensors, shards)
            mapped = MappedMemory(shards, self.options, self._mapped, bool(self._temporaries))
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
                self._mapped = self._fingerprint = None
                self._reader = TensorReader({})

    def _refresh(self, is_write: bool) -> None:
        mapped = self.mapped
        if self._is_fixed(mapped):
            return
        tensors = self._read_source()
        stale = self._remapping or mapped.was_reallocated()
        if not stale and self._fingerprint and self._fingerprint.matches(tensors):
            return
        self._fingerprint = None
        shards = self._collect(tensors)
        if self.options.snapshots:
            self._follow(mapped, shards)
        else:
            moved, temporaries = shards.moved_from(mapped.shards), self._temporaries
            # A write spares itself the second reading if it finds just what it found before.
            if not (is_write and moved == temporaries):
                temporaries = frozenset()
                if moved:
                    tensors, shards, temporaries = self._find_temporaries(tensors, shards)
            # No pull writes to a temporary, and a remap would lose the version of all the others.
            ignored = frozenset() if is_write else temporaries & self._temporaries
            if stale or (moved | temporaries) - ignored or mapped.maps_read_only(shards):
                memory = MappedMemory(shards, self.options, mapped, bool(temporaries))
                self._remap(self._pass_handles(memory), keep_version=False)
            else:
                self._follow(mapped, shards.keeping(temporaries, mapped.shards))
            self._temporaries = temporaries
        self._fingerprint = None if self._temporaries else Fingerprint(tensors)

    def _follow(self, mapped: MappedMemory, shards: RankShards) -> None:
        try:
            mapped.follow(shards)
        except InputError as error:
            raise InputError(f"{self.options.label}: {error}") from None

    def _find_temporaries(
        self, tensors: Mapping[str, Any], shards: RankShards
    ) -> tuple[Mapping[str, Any], RankShards, frozenset[str]]:
        """Read the tensors once more. Return them, their shards, and the names that have moved."""
        if not self.options.snapshots and self.options.versioned and not self._reader.is_mapping:
            fingerprint = Fingerprint(tensors)
            if not fingerprint.matches(tensors := self._read_source()):
                again = self._collect(tensors)
                return tensors, again, again.moved_from(shards)
        return tensors, shards, frozenset()

    def _is_fixed(self, mapped: MappedMemory) -> bool:
        """Return whether the source is a plain mapping of arrays whose memory cannot change."""
        return self._reader.is_mapping and not (mapped.shards.can_move or mapped.vmm_addresses)

    def _pass_handles(self, mapped: MappedMemory) -> MappedMemory:
        """Return `mapped` once the agent has its VMM handles, or else a staged form of it."""
        if refusal := pass_handles(self._connection, self.id, mapped.vmm_addresses):
            mapped.release()
            options = replace(self.options, vmm_refusal=refusal)
            return MappedMemory(mapped.shards, options, None, mapped.has_temporaries)
        return mapped

    def _read_source(self) -> Mapping[str, Any]:
        if self._mapped is not None:
            # Otherwise an FSDP2 module would list its gathered copies in place of its shards.
            self._mapped.drop_gathered_copies()
        return self._reader.read()

    def _collect(self, tensors: Mapping[str, Any]) -> RankShards:
        """Describe the tensors, and check them for everything that `Client.attach` does."""
        label, expected = self.options.label, self.options.place_in_mesh
        if expected and (place := place_in_mesh(tensors)) not in (None, expected):
            raise InputError(
                f"the mesh of {label} has changed since attach: its rank and world size are "
                f"{place}, and were {expected}: close the set and attach it again"
            )
        shards = collect(tensors, label)
        check_same_layout(self._layout, shards.layout, label)
        check_same_ties(self._ties, shards.ties, label)
        try:
            choose_device(self._connection.node, self.options.device.name, shards.views)
        except InputError as error:
            raise InputError(f"{label} has changed its device since attach: {error}") from None
        return shards

    def _remap(self, mapped: MappedMemory, keep_version: bool) -> None:
        remap = pb.Remap(attachment=self.id, memory=mapped.message, keep_version=keep_version)
        self._remapping = True
        self._connection.call(pb.ToAgent(remap=remap), mapped.fds).reply(DEFAULT_TIMEOUT, "remap")
        previous, self._mapped = self._mapped, mapped
        self._remapping = False
        if previous is not None:
            previous.release()
