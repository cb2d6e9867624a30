"""One rank's memory as the agent knows it, kept in step with the user's tensors."""

import secrets
import threading
import time
from collections.abc import Callable, Container, Mapping
from typing import Any

from tensorway.client.memory.collect import (
    Collected,
    Fingerprint,
    check_same_layout,
    check_same_ties,
    collect,
    named_tensors,
)
from tensorway.client.memory.gpu_order import finish_queued_work
from tensorway.client.memory.placement import Placement, Policy
from tensorway.client.rpc.calls import DEFAULT_TIMEOUT
from tensorway.client.rpc.connection import Connection
from tensorway.core.errors import InputError
from tensorway.protos import local_pb2 as pb
from tensorway.protos.convert.layouts import encode_rank_layout
from tensorway.protos.coordinator_pb2 import Rank


class Attachment:
    def __init__(
        self, connection: Connection, source: Any, collected: Collected, policy: Policy
    ) -> None:
        # Time comes first, so that a restarted coordinator can tell which trainer is the later.
        self.id = (time.time_ns() >> 20) << 20 | secrets.randbits(20)
        self.policy = policy
        self.closed = self.suspended = False
        self._connection = connection
        self._source = dict(source) if isinstance(source, Mapping) else source
        self._layout, self._ties = collected.layout, collected.ties
        self._placement: Placement | None = Placement(collected, policy)
        self._changing = threading.RLock()
        self._fingerprint: Fingerprint | None = None

    @property
    def placement(self) -> Placement:
        if self.closed or self.suspended or self._placement is None:
            state = "closed" if self.closed else "suspended: call resume()"
            raise InputError(f"{self.policy.who} is {state}")
        return self._placement

    def attach(self, rank: Rank, timeout: float) -> None:
        placement = self.placement
        layout = placement.collected.narrowed(self.policy.snapshot_dtype)
        rank.layout.CopyFrom(encode_rank_layout(layout))
        rank.state.attachment = self.id
        for names in self._ties:
            rank.ties.add(names=names)
        self.finish_queued_work()
        attach = pb.Attach(rank=rank, memory=placement.message, timeout=timeout)
        call = self._connection.call(pb.ToAgent(attach=attach), placement.fds)
        try:
            call.reply(timeout + DEFAULT_TIMEOUT, "attach")
        except BaseException:
            self._connection.send(pb.ToAgent(detach=self.id))
            raise

    def follow(self) -> bool:
        """Read the tensors again. Returns whether their memory had been replaced."""
        with self._changing:
            placement = self.placement
            if self._is_fixed(placement):
                return False
            tensors = self._read_source()
            reallocated = placement.was_reallocated()
            if not reallocated and self._fingerprint and self._fingerprint.matches(tensors):
                return False
            self._fingerprint = None
            collected = self._collect(tensors)
            moved = reallocated or not collected.same_memory(placement.collected)
            if moved and not self.policy.snapshots:
                self._remap(Placement(collected, self.policy, placement), keep_version=False)
            else:
                placement.collected = collected
            self._fingerprint = Fingerprint(tensors)
            return moved

    def was_replaced(self) -> bool:
        """What `follow` would return. It takes no lock, since `suspend` may be waiting for us."""
        placement, fingerprint = self.placement, self._fingerprint
        if self._is_fixed(placement):
            return False
        if placement.was_reallocated():
            return True
        tensors = self._read_source()
        if fingerprint and fingerprint.matches(tensors):
            return False
        return not self._collect(tensors).same_memory(placement.collected)

    def finish_queued_work(self) -> None:
        finish_queued_work(self.placement.collected.on_gpu)

    def serve_changes(self) -> None:
        """Staged shards follow what was done to the user's arrays, as shared ones do."""
        if self.placement.is_staged and not self.was_replaced():
            self.placement.stage_in()
        self.finish_queued_work()

    def check_writable(self, is_copied: Callable[[str], bool]) -> None:
        if (placement := self._placement) is not None:
            collected = placement.collected
            for name in filter(is_copied, map(collected.name_of, collected.read_only())):
                raise InputError(f"tensor {name!r} of {self.policy.who} is read-only")

    def deliver(self, names: Container[str] | None) -> None:
        self.check_writable(lambda name: names is None or name in names)
        if (placement := self._placement) is not None:
            placement.stage_out(names)
            placement.drop_gathered_copies()

    def suspend(self, timeout: float) -> None:
        with self._changing:
            if self.suspended:
                return
            placement = self.placement
            placement.drop_gathered_copies()
            message = pb.ToAgent(suspend=pb.Suspend(attachment=self.id, timeout=timeout))
            self._connection.call(message).reply(timeout + DEFAULT_TIMEOUT, "suspend")
            self.suspended = True
            self._fingerprint = None
            placement.release(offloading=True)
            if self.policy.snapshots:
                placement.collected = Collected(self._layout, [])
            else:
                self._placement = None

    def resume(self, keep_version: bool) -> None:
        with self._changing:
            if self.closed:
                raise InputError(f"{self.policy.who} is closed")
            if not self.suspended:
                return
            placement = Placement(self._collect(self._read_source()), self.policy, self._placement)
            if keep_version and not self.policy.snapshots:
                placement.stage_in()
            finish_queued_work(placement.collected.on_gpu)
            self._remap(placement, keep_version)
            self.suspended = False

    def close(self) -> None:
        with self._changing:
            try:
                if not self.closed:
                    self.closed = True
                    self._connection.call(pb.ToAgent(detach=self.id)).reply(
                        DEFAULT_TIMEOUT, "close"
                    )
            finally:
                if self._placement is not None:
                    self._placement.release()
                self._placement = self._source = self._fingerprint = None

    def _is_fixed(self, placement: Placement) -> bool:
        return isinstance(self._source, dict) and not placement.collected.can_move

    def _read_source(self) -> Mapping[str, Any]:
        if self._placement is not None:
            self._placement.drop_gathered_copies()  # or they are what a module would list
        return named_tensors(self._source)

    def _collect(self, tensors: Mapping[str, Any]) -> Collected:
        collected = collect(tensors, self.policy.who)
        check_same_layout(self._layout, collected.layout, self.policy.who)
        check_same_ties(self._ties, collected.ties, self.policy.who)
        return collected

    def _remap(self, placement: Placement, keep_version: bool) -> None:
        remap = pb.Remap(attachment=self.id, memory=placement.message, keep_version=keep_version)
        self._connection.call(pb.ToAgent(remap=remap), placement.fds).reply(
            DEFAULT_TIMEOUT, "remap"
        )
        if self._placement is not None:
            self._placement.release()
        self._placement = placement
