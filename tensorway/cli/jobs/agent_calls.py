"""Sends a job's requests to the agents of many nodes at once, through the coordinator.

The commands that run, plan or release jobs use it. Used as a context manager, it releases the sets
that the job did not keep, however the command ends.
"""

import contextlib
from collections.abc import Iterable, Mapping
from concurrent import futures
from typing import TYPE_CHECKING, Self

from tensorway.core.cluster.topology import Topology
from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.tensors.layout import SetLayout
from tensorway.protos import jobs_pb2 as pb
from tensorway.protos.convert.layouts import encode_rank_layout
from tensorway.protos.values_pb2 import Names

if TYPE_CHECKING:
    from tensorway.client.control import CoordinatorSession

_FINISH_SECONDS = 10.0


class JobCalls:
    def __init__(self, control: "CoordinatorSession", timeout: float) -> None:
        self._control = control
        self.timeout = timeout
        self._asked: set[str] = set()
        self._latest: dict[str, futures.Future[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Releases the sets that were not kept.

        A node that is still busy is skipped, and releases them when the session ends.
        """
        with contextlib.suppress(TensorwayError):
            self._asked -= {node for node, call in self._latest.items() if not call.done()}
            self.finish()

    def ask(self, requests: Mapping[str, pb.Request]) -> dict[str, pb.Reply]:
        """Returns each node's reply. Raises the first error without waiting for the other nodes."""
        calls = self._start(requests)
        done, _ = futures.wait(calls.values(), self.timeout, futures.FIRST_EXCEPTION)
        replies = {}
        for node, call in sorted(calls.items(), key=lambda item: item[1] not in done):
            reply = _outcome(node, call, self.timeout)
            if isinstance(reply, TensorwayError):
                raise reply
            replies[node] = reply
        return {node: replies[node] for node in requests}

    def ask_each(
        self, requests: Mapping[str, pb.Request], timeout: float | None = None
    ) -> dict[str, pb.Reply | TensorwayError]:
        """Returns each node's reply or error, so that one failure does not hide the others."""
        timeout = self.timeout if timeout is None else timeout
        calls = self._start(requests)
        futures.wait(calls.values(), timeout)
        return {node: _outcome(node, call, timeout) for node, call in calls.items()}

    def finish(self, keep: Iterable[str] = ()) -> dict[str, pb.Reply | TensorwayError]:
        """Releases every set that is not in `keep`, and waits until that is done.

        Ending the session would release them too, but only after the command had returned.
        """
        request = pb.Request(finish=Names(names=keep))
        replies = self.ask_each(dict.fromkeys(self._asked, request), _FINISH_SECONDS)
        self._asked.clear()
        return replies

    def _start(self, requests: Mapping[str, pb.Request]) -> dict[str, futures.Future[bytes]]:
        self._asked.update(requests)
        calls = {
            node: self._control.start_node_call(node, request.SerializeToString())
            for node, request in requests.items()
        }
        self._latest |= calls
        return calls


def parts_by_node(layout: SetLayout, topology: Topology, template: pb.Set) -> dict[str, pb.Set]:
    """Each node's part of a set, with the other fields of `template`."""
    parts: dict[str, pb.Set] = {}
    for number, (device, rank) in enumerate(zip(layout.devices, layout.ranks, strict=True)):
        if device.node not in parts:
            parts[device.node] = pb.Set(name=layout.name, world_size=len(layout.ranks))
            parts[device.node].MergeFrom(template)
        parts[device.node].ranks.add(
            rank=number,
            device=device.name,
            uuid=topology.device(device).uuid,
            layout=encode_rank_layout(rank),
        )
    return parts


def _outcome(node: str, call: futures.Future[bytes], timeout: float) -> pb.Reply | TensorwayError:
    if not call.done():
        return TensorwayError(f"node {node!r} did not answer in {timeout:g} s")
    try:
        return pb.Reply.FromString(call.result())
    except TensorwayError as error:
        kind = InputError if isinstance(error, InputError) else TensorwayError
        return kind(str(error) if repr(node) in str(error) else f"node {node!r}: {error}")
