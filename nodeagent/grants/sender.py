"""The source's half of a granted copy. It decides when each layer goes, and how.

A run costs as much as some megabytes do. So until all of a copy's layers are ready, it sends only
while its grant has no other run. The layers that become ready meanwhile then go together.
"""

import asyncio
import secrets
import time
from collections import deque
from typing import Any

from tensorway.backends.host.inline import INLINE_BYTES
from tensorway.core.errors import TensorwayError
from tensorway.nodeagent.grants.half import CopyHalf
from tensorway.nodeagent.grants.held import GrantedPlan
from tensorway.nodeagent.grants.tags import ALL_LAYERS
from tensorway.protos.grants_pb2 import PeerMessage
from tensorway.protos.requests_pb2 import Progress
from tensorway.telemetry.metrics import count_link_bytes


class Sender(CopyHalf):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._key = self.grant.source, self._opened.tag
        self._ready_layers = self._next_layer = 0
        self._queue: deque[GrantedPlan] = deque()

    def begin(self) -> None:
        if self._opened.when_ready:
            self._context.tags.watch(self._key, self)
        else:
            self._context.tags.drop_ready(self._key)
            self._ready_layers = self.grant.layers
            self.advance()
        if not self._peer_knows:
            self._send(PeerMessage())

    def on_ready(self, ready: dict[int, int]) -> bool:
        if self._is_stopping:
            return False
        grant = self.grant
        least = min(ready.get(rank, 0) for rank in grant.read_ranks)
        layers = grant.layers if least == ALL_LAYERS else min(least, grant.listed_layers)
        self._ready_layers = max(self._ready_layers, layers)
        self._was_ready = self._ready_layers == grant.layers
        self.advance()
        return self._was_ready

    def on_withdraw(self) -> None:
        """Layers that were ready may change now. The coordinator sends them all again."""
        if self._ready_layers:
            self.decline()

    def advance(self) -> None:
        while not self._is_stopping and self._attempt is None:
            is_sent = self._next_layer == self.grant.layers and not self._queue
            if is_sent and self._borrowing is None:
                if self.asked is None:  # Nobody here needs to hear how it ends.
                    self.is_done = True
                    self._end()
                return
            if not self._may_start() or self._borrowing is not None:
                return
            if self._queue:
                self._start(self._queue.popleft())
            elif self._next_layer == (sendable := self._sendable_layers()):
                return
            elif self.grant.running and self._ready_layers < self.grant.layers:
                self.grant.held_back[self.advance] = None
                return
            else:
                self._next_layer, plans = self.grant.widest(self._next_layer, sendable)
                self._queue.extend(plan for plan in plans if self._pages[plan.part])

    @property
    def waits_for_frozen_rank(self) -> bool:
        is_waiting = self._ready_layers < self.grant.layers
        return is_waiting and any(rank.owner.frozen for rank in self.grant.sources)

    def lose_peer(self, error: TensorwayError) -> None:
        """Bytes that were sent may arrive until the other end's lease has lapsed."""
        if self._heard_stop or not self._has_started or self.asked is None:
            super().lose_peer(error)
            return
        self.fail(error)
        left = self.link.heard_at + self._context.coordinator.deadlines.stall - time.monotonic()
        asyncio.get_running_loop().call_later(left, super().lose_peer, error)

    def _sendable_layers(self) -> int:
        """The last bytes end the copy, so they wait even for later layers that have none.

        A `ready` for those layers would otherwise stay in force, and start the tag's next copy.
        """
        if self._ready_layers in (0, self.grant.layers):
            return self._ready_layers
        return min(self._ready_layers, self.grant.last_layer(self._pages))

    def _start(self, plan: GrantedPlan) -> None:
        is_small = plan.on_host and plan.bytes * self._pages[plan.part] <= INLINE_BYTES
        step = PeerMessage(step=PeerMessage.Step(plan=plan.number))
        if is_small and self.link.has_room:
            self._send_inline(plan, step)
        else:
            step.step.attempt = secrets.randbits(64)
            if self.grant.is_local:  # The receiver's run does it all.
                self._send(step)
            else:
                self._run(plan, step.step.attempt, lambda: self._send(step))
        self._count_traffic(plan)

    def _send_inline(self, plan: GrantedPlan, step: PeerMessage) -> None:
        grant, inline = self.grant, self._context.inline
        try:
            step.step.payload = b"" if grant.is_local else inline.pack(grant, plan, self._opened)
        except TensorwayError as error:
            self.fail(error)
            return
        self._has_started = True
        self._send(step)
        for network, count in plan.traffic.items():
            sent = count * self._pages[plan.part]
            count_link_bytes(grant.source_node, grant.destination_node, network, sent)

    def _run_succeeded(self, plan: GrantedPlan, written: int) -> None:
        self.advance()

    def _release_tag(self) -> None:
        tags = self._context.tags
        tags.unwatch(self._key, self)
        # Once the receiver has been told, the tag may already be in use again.
        is_dropped = self._opened.when_ready and not (self._was_ready or self.is_declined)
        if is_dropped and not self._is_over:
            tags.drop_ready(self._key)

    def _progress(self) -> Progress:
        if self._is_stopping or self._borrowing or self._ready_layers == self.grant.layers:
            return Progress(waiting_for=self._slot_wait())
        ready = self._context.tags.ready_layers(self._key)
        rank = min(self.grant.read_ranks, key=lambda rank: (ready.get(rank, 0), rank))
        name, tag = self._key
        layer = f"layer {self._ready_layers} of " if self.grant.listed_layers else ""
        return Progress(waiting_for=f"rank {rank} of {name} has not said {layer}{tag!r} is ready")
