"""Forwards clients' requests to the coordinator, and makes sure that each gets exactly one reply.

`ClientConnection` calls it, and it offers each request to the agent's grants first. While the
coordinator is unreachable, requests wait here. Each one is then sent again if that is safe, and
otherwise fails, but only after other nodes have had time to stop writing.
"""

import asyncio
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from tensorway.core.errors import CancelledError, InputError, TensorwayError
from tensorway.core.limits import MAX_PENDING_REQUESTS
from tensorway.core.pending import PendingRequests
from tensorway.core.release import PAGE_PARTS
from tensorway.nodeagent.coordinator_link import CoordinatorLink
from tensorway.nodeagent.grants.requests import ClientRequest, RequestKey
from tensorway.nodeagent.grants.service import Grants
from tensorway.nodeagent.ranks.rank import PendingPull, Rank
from tensorway.protos.convert.page_requests import needs_parts_feature
from tensorway.protos.convert.values import decode_error, encode_error
from tensorway.protos.coordinator_pb2 import Report
from tensorway.protos.requests_pb2 import Reply, Request


@dataclass(eq=False)
class _ForwardedRequest:
    key: RequestKey
    request: Request
    reply: Callable[[Reply], None]
    puller: Rank | None = None
    pull: PendingPull | None = None
    sent: bool = False
    # Set while no coordinator knows of the request. It fails the request when it fires.
    timer: asyncio.TimerHandle | None = None

    @property
    def repeatable(self) -> bool:
        """Whether the request may be sent again to a restarted coordinator.

        A pull may, until it has started, and so may an untagged copy of an exact version. Any other
        copy may not, because the pages that it names may have been reused since.
        """
        if self.pull is not None:
            return not self.pull.started
        return self.request.copy.HasField("version") and not self.request.copy.tag


class RequestForwarder:
    grants: Grants  # set by `Agent`, since each of the two needs the other

    def __init__(self, link: CoordinatorLink) -> None:
        self._link = link
        self._by_id = PendingRequests[_ForwardedRequest](link.ids)
        self._by_key: dict[RequestKey, _ForwardedRequest] = {}

    def forward(
        self, key: RequestKey, request: Request, reply: Callable[[Reply], None], puller: Rank | None
    ) -> None:
        if request.HasField("cancel"):
            self.cancel(RequestKey(key.client, request.cancel))
            return
        if key in self._by_key:  # The reply to the first request answers this repeat too.
            return
        if not self.grants.take(asked := ClientRequest(key, request, reply)):
            self._pass_on(asked, puller)

    def hand_over(self, asked: ClientRequest) -> None:
        try:
            self._pass_on(asked, None)
        except TensorwayError as error:
            asked.answer(Reply(error=encode_error(error)))

    def _pass_on(self, asked: ClientRequest, puller: Rank | None) -> None:
        key, request, reply = asked
        release = self._link.release
        if PAGE_PARTS not in release.features and (
            request.ready.layers or needs_parts_feature(request.copy)
        ):
            raise InputError(
                f"the coordinator runs release {release.number}, which lacks the feature "
                f"{PAGE_PARTS!r} that parts, spans and layers need"
            )
        if request.HasField("inspect") and not self._can_inspect(key.client, request, reply):
            return
        if len(self._by_id) >= MAX_PENDING_REQUESTS:
            raise TensorwayError(
                f"the agent is at its limit MAX_PENDING_REQUESTS of {len(self._by_id):,}"
            )
        pending = self._by_key[key] = _ForwardedRequest(key, request, reply)
        request.id = self._by_id.add(pending)
        self.grants.tags.passed_on(request)
        if puller is not None:
            pending.puller, pending.pull = puller, PendingPull(key.request, request.copy.hooked)
            puller.pulls.append(pending.pull)
        if self._link.up.is_set():
            self._send(pending)
        else:
            self._fail_later(pending, self._link.deadlines.give_up)

    def cancel(self, key: RequestKey) -> None:
        self.grants.cancel(key)
        if (pending := self._by_key.get(key)) is None:
            return
        if pending.timer is None:
            self._link.send(Report(request=Request(cancel=pending.request.id)))
        elif not pending.sent or (pending.pull is not None and pending.repeatable):
            self._fail(pending, CancelledError("it was cancelled"))
        else:
            pending.request.ClearField("copy")  # This keeps it from being sent again.

    def cancel_all(self, client: Hashable) -> None:
        for key in [key for key in (*self._by_key, *self.grants.requests) if key.client is client]:
            self.cancel(key)

    def answer(self, reply: Reply) -> None:
        if (pending := self._by_id.pop(reply.id)) is None:
            return
        del self._by_key[pending.key]
        if pending.timer is not None:
            pending.timer.cancel()
        if pending.puller is not None and pending.pull is not None:
            pending.puller.pulls.remove(pending.pull)
            pending.puller.ledger.pull_ended(_failure_of(reply))
        reply.id = pending.key.request
        pending.reply(reply)

    def disconnected(self) -> None:
        """Sets each request to fail later, unless the coordinator is reached again first.

        It cannot fail at once, because other nodes may go on writing until the coordinator notices
        that this one is lost.
        """
        left = self._link.heard_at + self._link.deadlines.give_up - time.monotonic()
        for pending in self._by_id.values():
            if pending.timer is None:
                # If this process was frozen, that time has already passed, but this node's own
                # workers still need time to stop.
                self._fail_later(pending, max(left, self._link.deadlines.drain))

    def connected(self, same_coordinator: bool) -> None:
        """Sends the requests that were never sent, and those that are safe to repeat.

        Nothing is repeated to a coordinator that did not restart, because it has already failed
        those requests on every other rank.
        """
        for pending in self._by_id.values():
            if not pending.sent or (pending.repeatable and not same_coordinator):
                if pending.pull is not None:
                    pending.request.copy.resumed = True
                self._send(pending)
            elif pending.pull is not None:
                # Fail it now, or it would be mistaken for the rank's next pull.
                self._fail(pending, TensorwayError(self._link.unreachable()))

    def _send(self, pending: _ForwardedRequest) -> None:
        if pending.timer is not None:
            pending.timer.cancel()
        pending.sent, pending.timer = True, None
        self._link.send(Report(request=pending.request))
        if pending.request.HasField("ready"):
            self.answer(Reply(id=pending.request.id))

    def _can_inspect(
        self, client: Hashable, request: Request, reply: Callable[[Reply], None]
    ) -> bool:
        """Whether the coordinator knows the inspected request. If not, this replies itself."""
        target = self._by_key.get(RequestKey(client, request.inspect))
        if target is not None and target.timer is None:
            request.inspect = target.request.id
            return True
        answer = Reply(id=request.id)
        answer.progress.waiting_for = "" if target is None else self._link.unreachable()
        reply(answer)
        return False

    def _fail_later(self, pending: _ForwardedRequest, seconds: float) -> None:
        pending.timer = asyncio.get_running_loop().call_later(
            seconds, lambda: self._fail(pending, TensorwayError(self._link.unreachable()))
        )

    def _fail(self, pending: _ForwardedRequest, error: TensorwayError) -> None:
        self.answer(Reply(id=pending.request.id, error=encode_error(error)))


def _failure_of(reply: Reply) -> TensorwayError | None:
    errors = [reply.error, *(destination.error for destination in reply.result.destinations)]
    return next((decode_error(error) for error in errors if error.ByteSize()), None)
