"""The destination's half of a granted copy. It runs the sender's steps, in their order.

The copy has succeeded once this node has written exactly the bytes of its pages.
"""

import time
from collections import deque
from typing import Any

from tensorway.core.errors import TensorwayError
from tensorway.nodeagent.grants.half import CopyHalf
from tensorway.nodeagent.grants.held import GrantedPlan
from tensorway.protos.grants_pb2 import PeerMessage
from tensorway.protos.requests_pb2 import Progress
from tensorway.telemetry.tracing import span


class Receiver(CopyHalf):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._key = self.grant.destination, self._opened.tag
        self._steps: deque[PeerMessage.Step] = deque()
        self._moved, self._moved_at = 0, 0.0

    def begin(self) -> None:
        if not self._peer_knows:
            self._send(PeerMessage())
        if self._opened.tag:
            self._context.tags.expect(self._key, self)

    def receive(self, message: PeerMessage) -> None:
        if message.HasField("step"):
            self._steps.append(message.step)
            self.advance()
        else:
            super().receive(message)

    def advance(self) -> None:
        while not self._is_stopping and self._attempt is None and self._may_start():
            if self._borrowing is not None or not self._steps:
                return
            step = self._steps.popleft()
            plan = self.grant.plans[step.plan]
            if step.HasField("attempt"):
                self._run(plan, step.attempt, self._start_stall_clock)
            else:
                self._write(plan, step.payload)

    def check_stall(self) -> None:
        """Only this half checks, since a sender may rightly wait while this one has no slots."""
        if self._attempt is None:
            return
        now, moved = time.monotonic(), self._attempt.progress().moved
        if moved != self._moved:
            self._moved, self._moved_at = moved, now
        elif (quiet := now - self._moved_at) > self._context.coordinator.deadlines.stall:
            nodes = f"{self.grant.destination_node} waits for {self.grant.source_node}"
            self.fail(TensorwayError(f"no byte moved for {quiet:.1f} s: {nodes}"))

    def _start_stall_clock(self) -> None:
        self._moved, self._moved_at = 0, time.monotonic()

    def _write(self, plan: GrantedPlan, payload: bytes) -> None:
        self._has_started = True
        try:
            with span("copy", "grants", bytes=plan.bytes * self._pages[plan.part]):
                written = self._context.inline.write(self.grant, plan, self._opened, payload)
        except TensorwayError as error:
            self.fail(error)
        else:
            self._count(plan, written)

    def _run_succeeded(self, plan: GrantedPlan, written: int) -> None:
        self._count(plan, written)
        self.advance()

    def _count(self, plan: GrantedPlan, written: int) -> None:
        if written != (wanted := plan.bytes * self._pages[plan.part]):
            self.fail(
                TensorwayError(f"{written:,} bytes were written, but the plan has {wanted:,}")
            )
            return
        self.written += written
        self._count_traffic(plan)
        if self.written == self._total:
            self.is_done = True
            if self.asked is None:
                self._send(PeerMessage(stop=PeerMessage.Stop(done=True, is_answer=True)))
            self._end()

    def _release_tag(self) -> None:
        if self.is_declined:
            self._context.tags.stop_expecting(self._key, self)
        elif self._is_over and self._opened.tag:
            ranks = [rank.info.rank for rank in self.grant.destinations if not rank.closed]
            self._context.tags.arrive(self._key, self.error, ranks)

    def _progress(self) -> Progress:
        running = self._attempt.progress().written if self._attempt else 0
        return Progress(
            written=self.written + running,
            total=self._total if self._has_started else 0,
            waiting_for=self._slot_wait(),
        )
