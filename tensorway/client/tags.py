"""Sends a rank's `ready` announcements, and takes them back.

`TensorSet` calls it. An announcement that must wait for the GPU is sent from another thread. Once
`withdraw` has returned, no earlier announcement of that tag is in force or can still be sent.
"""

import logging
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from typing import Any

from tensorway.client.memory.gpu_order import mark_queued_work, waiter_for
from tensorway.client.rpc.calls import DEFAULT_TIMEOUT
from tensorway.client.rpc.connection import AgentConnection
from tensorway.client.rpc.waiting import call_locked
from tensorway.client.view import View
from tensorway.core.arguments import whole_number
from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_LAYERS
from tensorway.core.release import GRANTS, PAGE_PARTS, WITHDRAW
from tensorway.protos.requests_pb2 import Request, Tag

log = logging.getLogger(__name__)


class ReadyTags:
    def __init__(self, connection: AgentConnection, label: str, executor: Executor) -> None:
        self._connection, self._label, self._executor = connection, label, executor
        self._delayed: dict[object, str] = {}  # the tag of each announcement that waits
        self._lock = threading.RLock()

    def announce(self, tag: Tag, layer: int | None, event: Any, views: Iterable[View]) -> None:
        """Send it once `event` has completed, or without one, the work queued on `views`."""
        if layer is not None:
            self._connection.require(PAGE_PARTS, "a ready layer")
            if not 0 <= (layer := whole_number(layer, "a layer")) < MAX_LAYERS:
                raise InputError(f"layer {layer} is negative, or past the limit MAX_LAYERS")
            tag.layers = layer + 1
        key = object()
        if event is None:
            wait = mark_queued_work(views)
        else:
            wait = waiter_for(event, stop=lambda: key not in self._delayed)
        if wait is None:
            self._send(tag)
        else:
            self._delayed[key] = tag.tag
            self._executor.submit(self._announce_after, wait, key, tag)

    def withdraw(self, tag: Tag) -> None:
        self._connection.require(WITHDRAW, "withdraw")
        call_locked(self._lock, self._drop_delayed, tag.tag)
        self._connection.request(Request(withdraw=tag)).reply(DEFAULT_TIMEOUT, "withdraw")

    def close(self) -> None:
        call_locked(self._lock, self._delayed.clear)

    def _send(self, tag: Tag) -> None:
        # An agent without grants cannot tell two requests apart unless each asks for a reply.
        if GRANTS in self._connection.features:
            self._connection.check_open()
            self._connection.notify(Request(ready=tag))
        else:
            self._connection.request(Request(ready=tag))

    def _drop_delayed(self, tag: str) -> None:
        for key, delayed in self._delayed.copy().items():
            if delayed == tag:
                self._delayed.pop(key, None)

    def _announce_after(self, wait: Callable[[], None], key: object, tag: Tag) -> None:
        try:
            wait()
            with self._lock:
                if key in self._delayed:
                    self._send(tag)
        except Exception as error:
            # No caller can receive this error, so log it. The copy is not started.
            log.error("%s cannot say that %r is ready: %s", self._label, tag.tag, error)
        self._delayed.pop(key, None)
