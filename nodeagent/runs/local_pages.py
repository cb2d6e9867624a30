"""Repeats page copies that stay inside this node, without asking the coordinator.

Such a copy takes no lock and no slot, so once the coordinator has planned one, it lets the agent
run the same request with other pages (a `Shortcut` in coordinator.proto). `RequestForwarder` offers
each copy here first. A request that looks wrong is left to the coordinator, which words the error.
"""

import secrets
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from tensorway.core.bounded_dict import BoundedDict
from tensorway.core.errors import CancelledError
from tensorway.core.limits import MAX_SELECTED_INDICES
from tensorway.core.plans.run import page_grid
from tensorway.nodeagent.runs.attempt import LocalAttempt
from tensorway.protos.convert.page_requests import PageRequest, split_page_request
from tensorway.protos.coordinator_pb2 import Prepare
from tensorway.protos.requests_pb2 import Copy, Reply
from tensorway.protos.runs_pb2 import Finished
from tensorway.telemetry.metrics import observe_transfer

_MOST_GRANTS = 1024
# Copies beyond this many at once go to the coordinator, which queues and limits them.
_MOST_RUNNING = 256

Runner = Callable[[Prepare, Callable[[Finished], None]], LocalAttempt | None]


class RequestKey(NamedTuple):
    client: Hashable
    request: int  # the client's own id for it


class LocalPageCopies:
    def __init__(self, run: Runner) -> None:
        self._run = run
        self._granted: BoundedDict[bytes, Prepare] = BoundedDict(_MOST_GRANTS)
        self.running: dict[RequestKey, LocalAttempt] = {}

    def grant(self, prepare: Prepare) -> None:
        """Remembers a copy that the coordinator allows this agent to repeat."""
        self._granted.put(prepare.shortcut.form, Prepare())
        self._granted[prepare.shortcut.form].CopyFrom(prepare)

    def revoke(self) -> None:
        self._granted.clear()

    def take(self, key: RequestKey, request: Copy, reply: Callable[[Reply], None]) -> bool:
        """Starts the copy here if it can. Returns False if it must go to the coordinator."""
        if key in self.running:
            return True
        if not self._granted or len(self.running) >= _MOST_RUNNING:
            return False
        if (pages := split_page_request(request)) is None or pages.form not in self._granted:
            return False
        if (prepare := _prepare_for(self._granted[pages.form], pages)) is None:
            return False
        started = time.monotonic()

        def finish(finished: Finished) -> None:
            self.running.pop(key, None)
            answer = Reply(id=key.request)
            answer.result.bytes = finished.written
            error = finished.error if finished.HasField("error") else None
            answer.result.destinations.add(name=request.destinations[0].set, error=error)
            reply(answer)
            observe_transfer(time.monotonic() - started, "failed" if error else "done")

        attempt = self._run(prepare, finish)
        if attempt is not None and not attempt.finished:
            self.running[key] = attempt
        return attempt is not None

    def cancel(self, key: RequestKey) -> None:
        if (attempt := self.running.get(key)) is not None:
            attempt.abort(CancelledError("it was cancelled"))


def _prepare_for(granted: Prepare, pages: PageRequest) -> Prepare | None:
    """The granted `Prepare` with these pages in it, or None if the pages are not valid."""
    dims, shortcut, count = granted.run.source.paged_dims, granted.shortcut, 1
    for dim, held, room in zip(
        dims, shortcut.source_sizes, shortcut.destination_sizes, strict=True
    ):
        read, written = pages.reads[dim], pages.writes[dim]
        count *= len(read)
        if not 0 < count <= MAX_SELECTED_INDICES or len(written) != len(read):
            return None
        if read.view(np.uint64).max() >= held or written.view(np.uint64).max() >= room:
            return None
        if len(set(written.tolist())) < len(written):
            return None
    prepare = Prepare()
    prepare.CopyFrom(granted)
    prepare.run.attempt = secrets.randbits(64)
    prepare.run.transfer = f"{prepare.run.attempt >> 16:012x}"
    prepare.run.source.pages = page_grid([pages.reads[dim] for dim in dims]).tobytes()
    prepare.run.destination.pages = page_grid([pages.writes[dim] for dim in dims]).tobytes()
    return prepare
