"""The quantised views through which an attempt reads this node's source ranks.

A view is a memory in the rank's worker, with a buffer of scales. Measuring overwrites that buffer,
so a view serves one attempt at a time. It is then kept for the next, along with the tables that the
worker has built for it.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass

from tensorway.nodeagent.ranks.memory import ClientMemory, new_memory_id
from tensorway.nodeagent.ranks.rank import Rank
from tensorway.protos.worker_pb2 import ToWorker

_IDLE_VIEWS = 8  # of each memory


@dataclass
class _View:
    id: int
    rank: Rank
    memory: ClientMemory
    recipe: bytes
    is_busy: bool = False  # the worker is writing its scales
    is_released: bool = False


class Views:
    """One attempt's views, by attachment."""

    def __init__(self) -> None:
        self._views: dict[int, _View] = {}

    def memory_id(self, rank: Rank, memory: ClientMemory) -> int:
        """The id under which the worker has what the attempt is to read or write."""
        return view.id if (view := self._views.get(rank.attachment)) else memory.id

    def open(self, rank: Rank, memory: ClientMemory, recipe: bytes) -> None:
        idle = memory.idle_views
        view_id = next((each for each in idle if idle[each] == recipe), None) or new_memory_id()
        idle.pop(view_id, None)
        self._views[rank.attachment] = _View(view_id, rank, memory, recipe)

    async def measure(self) -> dict[int, bytes]:
        """Has the workers find every scale, and returns each rank's partial scales."""
        views = dict(self._views)
        messages = (
            ToWorker(measure=ToWorker.Measure(view=v.id, memory=v.memory.id, recipe=v.recipe))
            for v in views.values()
        )
        answers = await asyncio.gather(*map(self._ask, views.values(), messages))
        return dict(zip(views, answers, strict=True))

    async def replace_partial_scales(self, scales: Mapping[int, bytes]) -> None:
        asked = (
            self._ask(view, ToWorker(scales=ToWorker.Scales(view=view.id, scales=scales[key])))
            for key, view in self._views.items()
            if key in scales
        )
        await asyncio.gather(*asked)

    def release(self) -> None:
        """Call it once no run reads the sources."""
        while self._views:
            view = self._views.popitem()[1]
            view.is_released = True
            if not view.is_busy:
                _keep(view)

    async def _ask(self, view: _View, message: ToWorker) -> bytes:
        if view.is_released:
            return b""
        view.is_busy = True
        try:
            return (await view.rank.worker.ask(message)).scales
        finally:
            view.is_busy = False
            if view.is_released:
                _keep(view)


def _keep(view: _View) -> None:
    idle = view.memory.idle_views
    idle[view.id] = view.recipe
    is_mapped = any(buffer.memory is view.memory for buffer in view.rank.buffers)
    while len(idle) > (_IDLE_VIEWS if is_mapped else 0):
        del idle[oldest := next(iter(idle))]
        view.rank.worker.send(ToWorker(unmap=oldest))
