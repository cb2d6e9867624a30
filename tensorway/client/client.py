"""`connect` and `Client`: where a user's process starts.

A client owns one connection to its node's agent, and the sets that were attached through it. The
agent sends it a `Finalize` message when a copy into one of those sets needs a last step in this
process, such as moving staged bytes into the user's arrays or running `after`.
"""

import contextlib
import gc
import math
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from tensorway.client.describe import Describer, SetInfo, TensorInfo
from tensorway.client.memory.attachment import Attachment
from tensorway.client.memory.changes import TensorReader
from tensorway.client.memory.collect import SnapshotDTypes, collect, place_in_mesh
from tensorway.client.memory.devices import choose_device
from tensorway.client.memory.mapped import AttachOptions
from tensorway.client.memory.staging import allocate_on, array_over
from tensorway.client.rpc.calls import DEFAULT_TIMEOUT, seconds
from tensorway.client.rpc.connection import AgentConnection
from tensorway.client.rpc.ray_lookup import ray_socket
from tensorway.client.rpc.requests import build_copy
from tensorway.client.selection import Selection, encode_names
from tensorway.client.tensor_set import TensorSet
from tensorway.client.transfer import Transfer, start_copy
from tensorway.core.arguments import system_text, whole_number
from tensorway.core.errors import InputError, TensorwayError, listed
from tensorway.core.limits import (
    MAX_DIMS,
    MAX_RANKS,
    MAX_SNAPSHOTS,
    check_limit,
    check_name,
    is_text,
)
from tensorway.core.plans.problem import Hints
from tensorway.core.release import PAGE_PARTS
from tensorway.core.system.agent_socket import socket_folder
from tensorway.core.tensors.dtypes import CASTABLE, DType
from tensorway.protos.convert.page_requests import needs_parts_feature
from tensorway.protos.convert.values import encode_error
from tensorway.protos.coordinator_pb2 import Rank
from tensorway.protos.local_pb2 import Finalize
from tensorway.protos.requests_pb2 import Reply

Side = Selection | TensorSet | str


def connect(
    socket_path: str | os.PathLike[str] | None = None, *, timeout: float = 60.0
) -> "Client":
    """Connect to the agent of this node, and return a `Client`.

    The agent's socket is the first of these that is given or found: `socket_path`, the environment
    variable TENSORWAY_AGENT, the agent that a `RayCluster` runs on this Ray node, or the only
    socket in the default folder. `timeout` is how many seconds the agent may take to start and to
    answer, here and in each `attach` and `describe`.
    """
    timeout = seconds(timeout)
    named = None if socket_path is None else system_text(socket_path, "the agent's socket")
    path = named or os.environ.get("TENSORWAY_AGENT") or ray_socket(timeout) or _only_socket()
    return Client(os.fspath(path), timeout)


class Client:
    """A connection to this node's agent, returned by `connect`. `node` is the node's name.

    Any thread may use a client. A forked child must connect again, and so must a process whose
    agent has restarted. A `with` block closes the client at its end.
    """

    def __init__(self, socket_path: str, timeout: float) -> None:
        self._sets: dict[int, TensorSet] = {}
        self._timeout = timeout
        self._connection = AgentConnection(socket_path, timeout, self._on_finalize)
        self._describer = Describer(self._connection)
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
        deltas: bool = False,
    ) -> TensorSet:
        """Add this process's tensors to the set `name` as one rank, and return its `TensorSet`.

        It does not wait for the other ranks.

        - `tensors` is a mapping of names to tensors, a torch module, or a function that returns
          either. A tensor is a NumPy, torch or CuPy array, a DTensor, a `Shard`, or a list of them.
        - `rank` and `world_size` default to this process's place in the DTensors' mesh, or to 0 and
          1 if there is no DTensor.
        - `device` is `cpu:N` or `cuda:N`, as the agent numbers them. It defaults to where the data
          is.
        - `versioned=False` makes a set without versions or locks, such as a KV cache.
        - `share=False` leaves torch's host tensors where they are, and stages them and GPU tensors
          through a second copy. By default, torch's host tensors move into shared memory.
        - `snapshots=N` keeps N spare copies. Each `write` ends by filling one, and other sets read
          those. `snapshot_dtype` casts wider floating-point tensors in them. It is a dtype, or a
          mapping of globs to dtypes, in which the first match wins and None keeps a tensor's own.
        - `deltas=True` records what each `write` changes in the snapshots. Over a slow link, a
          replica that holds an earlier version then gets only those changes.
        """
        check_name(name, "a set's name")
        with _collector_paused():
            reader = TensorReader(tensors)
            named = reader.read()
            has_defaults = rank is None or world_size is None
            mesh = (place_in_mesh(named) or (0, 1)) if has_defaults else None
            rank, world_size = _rank_and_world_size(name, mesh, rank, world_size)
            label = f"rank {rank} of {name}"
            shards = collect(named, label)
            chosen = choose_device(self._connection.node, device, shards.views)
            snapshots, casts = _check_snapshots(snapshots, snapshot_dtype, versioned)
            if deltas and not snapshots:
                raise InputError("deltas=True needs snapshots=N, in which it finds the changes")
            options = AttachOptions(
                label, chosen, bool(versioned), bool(share), snapshots, casts, mesh, bool(deltas)
            )
            attachment = Attachment(self._connection, reader, named, shards, options)
        identity = name, rank, world_size
        handle = TensorSet(self._connection, attachment, identity, self._forget)
        # Register the handle first, because a waiting copy may be delivered to it before the agent
        # answers the attach.
        self._sets[attachment.id] = handle
        rank_message = Rank(
            set=name,
            rank=rank,
            world_size=world_size,
            device=chosen.name,
            versioned=options.versioned,
            snapshots=snapshots,
        )
        try:
            attachment.attach(rank_message, self._timeout)
        except BaseException:
            self._forget(attachment.id)
            raise
        return handle

    def describe(self, name: str) -> SetInfo:
        """Return the `tensors`, `world_size`, `versions` and `epoch` of the set `name`.

        It raises an `InputError` unless all the set's ranks are attached. Asking again is cheap.
        """
        return self._describer.describe(name, self._timeout)

    def source_tensors(
        self, name: str, timeout: float | None = DEFAULT_TIMEOUT
    ) -> dict[str, TensorInfo]:
        """Return the `shape` and `dtype` of each tensor that a pull from the set `name` can get.

        It waits for all the set's ranks to attach. If the set has left, it describes a replica that
        holds one of its versions.
        """
        return self._describer.source_tensors(name, seconds(timeout))

    def empty(self, shape: int | Sequence[int], dtype: Any, device: str | None = None) -> Any:
        """Allocate an array that the agent can map directly, so that it never needs staging.

        It is a NumPy array on the host, and a CuPy array if `device` is a GPU.
        """
        sizes: Any = shape if isinstance(shape, Sequence) or np.ndim(shape) else (shape,)
        extent = tuple(whole_number(size, "a size") for size in sizes)
        check_limit("MAX_DIMS", MAX_DIMS, len(extent), "dimensions")
        if min(extent, default=0) < 0:
            raise InputError(f"a shape cannot be {extent}")
        element_type, chosen = DType.of(dtype), choose_device(self._connection.node, device)
        buffer, _ = allocate_on(chosen, math.prod(extent) * element_type.itemsize)
        return array_over(buffer, 0, extent, element_type)

    def tensors(self, name: str) -> Selection:
        """Return a `Selection` of the whole set `name`. The set need not exist yet."""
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
        layers: Iterable[str | Iterable[str]] | None = None,
        verify: bool = False,
        hints: Hints | None = None,
    ) -> Transfer:
        """Start a copy from `source` to `destination`, and return its `Transfer` at once.

        Each side is a set's name, a `TensorSet` or a `Selection`, on any node. A list of
        destinations makes one broadcast. `version`, `min_version`, `verify` and `hints` are as in
        `TensorSet.pull`.

        With a `tag`, the destination's ranks can wait for the copy with `TensorSet.arrival`. With
        `when_ready` too, it starts only once the source's ranks have called `TensorSet.ready`.
        `layers` then lists the tensors in the order in which they become ready, so that each layer
        can go as soon as it is. A layer is a name, a glob, or a list of them.
        """
        one = isinstance(destination, str | bytes) or not isinstance(destination, Iterable)
        many: Any = [destination] if one else destination
        request = build_copy(source, many, version, min_version, verify, hints)
        if tag is not None or when_ready:
            check_name(tag, "a tag")
            request.tag, request.when_ready = tag or "", bool(when_ready)
        if layers is not None:
            if not when_ready or isinstance(layers, str) or not isinstance(layers, Iterable):
                raise InputError("layers is a list of names or globs, and needs when_ready=True")
            request.layers.extend(map(encode_names, layers))
        if needs_parts_feature(request):
            self._connection.require(PAGE_PARTS, "a copy with parts, a span or layers")
        written = {each.set for each in request.destinations}
        self._finish_queued_work(written if when_ready else written | {request.source.set})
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
        """Wait for the GPU work that is queued on this client's unversioned sets among `names`.

        A versioned set does that in `write` and `read`, which an unversioned set does not have.
        """
        for handle in list(self._sets.values()):
            attachment = handle._attachment
            if handle.name in names and not (attachment.options.versioned or attachment.suspended):
                attachment.finish_queued_work()

    def _on_finalize(self, message: Finalize) -> None:
        """Runs on the connection's reader thread. A message without an id needs no reply."""
        if message.id:
            # Each gets its own thread, because the `after` functions of two ranks in one process
            # may wait for each other.
            threading.Thread(target=self._finalize, args=(message,), daemon=True).start()
        elif (handle := self._sets.get(message.attachment)) is not None:
            # Stay on the reader thread, so that this happens before any later lock is granted.
            handle._on_overwritten()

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


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause Python's garbage collector.

    Describing a large model makes so many objects that it would search the whole process many
    times over.
    """
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def _rank_and_world_size(
    name: str, mesh: tuple[int, int] | None, rank: int | None, world_size: int | None
) -> tuple[int, int]:
    in_mesh, mesh_size = mesh or (0, 1)
    rank = in_mesh if rank is None else whole_number(rank, "rank")
    world_size = mesh_size if world_size is None else whole_number(world_size, "world_size")
    check_limit("MAX_RANKS", MAX_RANKS, world_size, f"ranks of {name}")
    if not 0 <= rank < world_size:
        raise InputError(f"{name} cannot have rank {rank} with world_size={world_size}")
    return rank, world_size


def _check_snapshots(count: int, dtype: Any, versioned: bool) -> tuple[int, SnapshotDTypes]:
    count = whole_number(count, "snapshots")
    check_limit("MAX_SNAPSHOTS", MAX_SNAPSHOTS, count, "snapshots")
    if count < 0 or (count and not versioned):
        raise InputError(f"snapshots={count} needs a versioned set and a count of at least 0")
    if dtype is None:
        return count, ()
    casts = []
    for glob, each in dtype.items() if isinstance(dtype, Mapping) else [("*", dtype)]:
        if not is_text(glob):
            raise InputError(f"a key of snapshot_dtype must be a name or a glob, not {glob!r}")
        casts.append((glob, None if each is None else DType.of(each)))
    if not count or any(cast not in (None, *CASTABLE) for _, cast in casts):
        raise InputError(f"snapshot_dtype={dtype} needs snapshots=N and a floating-point dtype")
    return count, tuple(casts)
