"""A process's connection to the agent of its node."""

import math
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from tensorway.client.memory.attachment import Attachment
from tensorway.client.memory.collect import collect, named_tensors
from tensorway.client.memory.devices import choose_device
from tensorway.client.memory.placement import Policy
from tensorway.client.memory.staging import allocate_on, array_over
from tensorway.client.rpc.calls import seconds
from tensorway.client.rpc.connection import Connection
from tensorway.client.rpc.ray_lookup import ray_socket
from tensorway.client.rpc.requests import build_copy
from tensorway.client.selection import Selection
from tensorway.client.tensor_set import TensorSet
from tensorway.client.transfer import Transfer, start_copy
from tensorway.client.view import is_torch
from tensorway.core.arguments import system_text, whole_number
from tensorway.core.errors import InputError, TensorwayError, listed
from tensorway.core.limits import MAX_DIMS, MAX_RANKS, MAX_SNAPSHOTS, check_limit, check_name
from tensorway.core.plans.problem import Hints
from tensorway.core.system.agent_socket import socket_folder
from tensorway.core.tensors.dtypes import CASTABLE, DType
from tensorway.protos.convert.values import encode_error
from tensorway.protos.coordinator_pb2 import Rank
from tensorway.protos.local_pb2 import Finalize
from tensorway.protos.requests_pb2 import Reply

Side = Selection | TensorSet | str


def connect(
    socket_path: str | os.PathLike[str] | None = None, *, timeout: float = 60.0
) -> "Client":
    """Connect to this node's agent.

    That is the one named, or TENSORWAY_AGENT, or a `RayCluster`'s, or the only one running.
    """
    timeout = seconds(timeout)
    named = None if socket_path is None else system_text(socket_path, "the agent's socket")
    path = named or os.environ.get("TENSORWAY_AGENT") or ray_socket(timeout) or _only_socket()
    return Client(os.fspath(path), timeout)


class Client:
    """Made by `connect`. Any thread may use it; a forked child must connect anew."""

    def __init__(self, socket_path: str, timeout: float) -> None:
        self._sets: dict[int, TensorSet] = {}
        self._timeout = timeout
        self._connection = Connection(socket_path, timeout, self._on_finalize)
        self.node = self._connection.node.name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def attach(
        self,
        name: str,
        tensors: Any,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        device: str | None = None,
        versioned: bool = True,
        share: bool = True,
        snapshots: int = 0,
        snapshot_dtype: Any = None,
    ) -> TensorSet:
        """Join the set `name` with this rank's shards. It never waits for other ranks.

        `tensors` is a mapping of names to tensors, a torch module, or a function that returns
        either. torch's host tensors move into shared memory in place, unless `share` is false.
        With `snapshots`, each `write` ends by taking a copy, which is what others read.
        """
        check_name(name, "a set's name")
        named = named_tensors(tensors)
        rank, world_size = _position(name, named, rank, world_size)
        who = f"rank {rank} of {name}"
        collected = collect(named, who)
        chosen = choose_device(self._connection.node, device, collected.views)
        snapshots, narrow = _snapshots(snapshots, snapshot_dtype, versioned)
        policy = Policy(who, chosen, bool(versioned), bool(share), snapshots, narrow)
        attachment = Attachment(self._connection, tensors, collected, policy)
        identity = name, rank, world_size
        handle = TensorSet(self._connection, attachment, identity, self._forget)
        # Known before the agent answers: a waiting copy may be delivered first.
        self._sets[attachment.id] = handle
        described = Rank(
            set=name,
            rank=rank,
            world_size=world_size,
            device=chosen.name,
            versioned=policy.versioned,
            snapshots=snapshots,
        )
        try:
            attachment.attach(described, self._timeout)
        except BaseException:
            self._forget(attachment.id)
            raise
        return handle

    def empty(self, shape: int | Sequence[int], dtype: Any, device: str | None = None) -> Any:
        """A NumPy array, or on a GPU a CuPy one, that is shared with the agent from the start."""
        sizes: Any = shape if isinstance(shape, Sequence) or np.ndim(shape) else (shape,)
        extent = tuple(whole_number(size, "a size") for size in sizes)
        check_limit("MAX_DIMS", MAX_DIMS, len(extent), "dimensions")
        if min(extent, default=0) < 0:
            raise InputError(f"a shape cannot be {extent}")
        kind, chosen = DType.of(dtype), choose_device(self._connection.node, device)
        buffer, _ = allocate_on(chosen, math.prod(extent) * kind.itemsize)
        return array_over(buffer, 0, extent, kind)

    def tensors(self, name: str) -> Selection:
        """The set called `name`, wherever its ranks are."""
        return Selection(name)

    def copy(
        self,
        source: Side,
        destination: Side | Iterable[Side],
        version: int | None = None,
        *,
        min_version: int | None = None,
        tag: str | None = None,
        when_ready: bool = False,
        verify: bool = False,
        hints: Hints | None = None,
    ) -> Transfer:
        """Copy one set to another, or to many as one broadcast.

        The destination's ranks can wait for `tag` to arrive. With `when_ready`, the copy first
        waits for the source's ranks to say that the tag is ready.
        """
        one = isinstance(destination, str | bytes) or not isinstance(destination, Iterable)
        many: Any = [destination] if one else destination
        request = build_copy(source, many, version, min_version, verify, hints)
        if tag is not None or when_ready:
            check_name(tag, "a tag")
            request.tag, request.when_ready = tag or "", bool(when_ready)
        touched = {each.set for each in request.destinations}
        self._finish_queued_work(touched if when_ready else touched | {request.source.set})
        return start_copy(self._connection, request)

    def close(self) -> None:
        """Cancel this client's copies and detach its sets."""
        self._connection.cancel_copies()
        for handle in list(self._sets.values()):
            handle.close()
        self._connection.close()

    def _forget(self, attachment: int) -> None:
        self._sets.pop(attachment, None)

    def _finish_queued_work(self, names: set[str]) -> None:
        """Unversioned sets have no `write` or `read` to do it at."""
        for handle in list(self._sets.values()):
            attachment = handle._attachment
            if handle.name in names and not (attachment.policy.versioned or attachment.suspended):
                attachment.finish_queued_work()

    def _on_finalize(self, message: Finalize) -> None:
        if message.id:
            # A thread each: the functions of two ranks in one process may wait for each other.
            threading.Thread(target=self._finalize, args=(message,), daemon=True).start()
        elif (handle := self._sets.get(message.attachment)) is not None:
            handle._overwritten()  # on this thread, so before any later lock is granted

    def _finalize(self, message: Finalize) -> None:
        reply = Reply(id=message.id)
        try:
            if (handle := self._sets.get(message.attachment)) is None:
                raise TensorwayError("it has been closed")
            handle._finalize(message)
        except BaseException as error:
            reply.error.CopyFrom(encode_error(error))
        self._connection.finalized(reply)


def _only_socket() -> os.PathLike[str]:
    sockets = sorted(socket_folder().glob("*.sock"))
    if len(sockets) != 1:
        found = f"several: {listed(map(str, sockets))}" if sockets else "none"
        raise InputError(
            f"name the agent's socket or set TENSORWAY_AGENT; this machine has {found}"
        )
    return sockets[0]


def _position(
    name: str, tensors: Mapping[str, Any], rank: int | None, world_size: int | None
) -> tuple[int, int]:
    mesh = None
    if (rank is None or world_size is None) and any(map(is_torch, tensors.values())):
        from tensorway.client.pytorch.dtensors import mesh_position

        mesh = mesh_position(tensors.values())
    in_mesh, mesh_size = mesh or (0, 1)
    rank = in_mesh if rank is None else whole_number(rank, "rank")
    world_size = mesh_size if world_size is None else whole_number(world_size, "world_size")
    check_limit("MAX_RANKS", MAX_RANKS, world_size, f"ranks of {name}")
    if not 0 <= rank < world_size:
        raise InputError(f"{name} cannot have rank {rank} with world_size={world_size}")
    return rank, world_size


def _snapshots(count: int, dtype: Any, versioned: bool) -> tuple[int, DType | None]:
    count = whole_number(count, "snapshots")
    check_limit("MAX_SNAPSHOTS", MAX_SNAPSHOTS, count, "snapshots")
    if count < 0 or (count and not versioned):
        raise InputError(f"snapshots={count} needs a versioned set and a count of at least 0")
    if dtype is None:
        return count, None
    if not count or DType.of(dtype) not in CASTABLE:
        raise InputError(f"snapshot_dtype={dtype} needs snapshots=N and a floating-point dtype")
    return count, DType.of(dtype)
