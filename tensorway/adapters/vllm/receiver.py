"""Fills an inference engine's tensors with slices of a source set's tensors.

`TensorwayEngine` calls it. It imports torch but not vLLM, so that it can be tested without vLLM.
"""

import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tensorway.client import TensorSet, connect
from tensorway.client.rpc.calls import seconds
from tensorway.core.errors import InputError, WaitTimeoutError
from tensorway.core.tensors.dtypes import CASTABLE
from tensorway.core.tensors.layout import Holding
from tensorway.core.tensors.shard import Shard
from tensorway.protos.convert.layouts import decode_set_layout
from tensorway.protos.requests_pb2 import Request

_CASTABLE = {getattr(torch, dtype.name) for dtype in CASTABLE}
_POLL_SECONDS = 0.05

Bounds = Sequence[tuple[int, int]]  # start and stop in each dimension


class RequestedTensor(NamedTuple):
    """One tensor of the source. Each of `targets` pairs a box of it with the tensor to fill.

    If `targets` is None, the engine wants the whole tensor in a new buffer.
    """

    shape: tuple[int, ...]
    dtype: Any
    targets: Sequence[tuple[Bounds, Any]] | None


class Receiver:
    """One rank of an engine's set.

    The set is suspended between updates, because the engine may then rearrange or free its weights.
    """

    def __init__(
        self,
        name: str,
        source: str,
        *,
        socket: str | None,
        rank: int,
        world_size: int,
        device: Any,
        timeout: float,
    ) -> None:
        self.source = source
        self.received_bytes = 0  # in the last update, summed over all ranks
        self._name, self._rank, self._world_size = name, rank, world_size
        self._device, self._timeout = device, seconds(timeout)
        self._client = connect(socket)
        self._set: TensorSet | None = None
        self._shards: dict[str, list[Shard]] = {}

    def source_tensors(self) -> dict[str, Holding]:
        """Wait until all the source's ranks have attached, and describe its tensors."""
        until = time.monotonic() + self._timeout
        while True:
            call = self._client._connection.request(Request(describe=self.source))
            try:
                return decode_set_layout(call.reply(self._timeout, "describe").layout).tensors
            except InputError as error:
                if time.monotonic() > until:
                    raise WaitTimeoutError(f"after {self._timeout:g} s, {error}") from None
            time.sleep(_POLL_SECONDS)

    def receive(
        self,
        requested: Mapping[str, RequestedTensor],
        version: int | None = None,
        min_version: int | None = None,
        verify: bool = False,
    ) -> dict[str, Any]:
        """Pull one version, and return the tensors requested whole. Every rank must call it."""
        whole, pending_copies = {}, list[tuple[Any, Any]]()
        try:
            for name, (shape, dtype, targets) in requested.items():
                if targets is None:
                    whole[name] = torch.empty(shape, dtype=dtype, device=self._device)
                    targets = [([(0, size) for size in shape], whole[name])]
                self._shards[name] = _shards_of(shape, dtype, targets, pending_copies)
            self._pull(self._attach(), version, min_version, verify)
        finally:
            self._shards.clear()
        with torch.inference_mode():
            for target, buffer in pending_copies:
                target.copy_(buffer.view(target.shape))
        return whole

    def close(self) -> None:
        self._client.close()

    def _attach(self) -> TensorSet:
        if self._set is None:
            self._set = self._client.attach(
                self._name, lambda: self._shards, rank=self._rank, world_size=self._world_size
            )
        else:
            self._set.resume(keep_version=False)
        return self._set

    def _pull(
        self, weights: TensorSet, version: int | None, min_version: int | None, verify: bool
    ) -> None:
        try:
            transfer = weights.pull(self.source, version, min_version=min_version, verify=verify)
            try:
                self.received_bytes = transfer.wait(self._timeout).bytes
            finally:
                transfer.cancel()
        finally:
            weights.suspend(self._timeout)


def _shards_of(
    shape: tuple[int, ...],
    dtype: Any,
    targets: Sequence[tuple[Bounds, Any]],
    pending_copies: list[tuple[Any, Any]],
) -> list[Shard]:
    """Return a shard for each target.

    If a target cannot be viewed in its box's shape, or needs a cast that Tensorway does not do, the
    shard is a temporary buffer instead. The target and that buffer are added to `pending_copies`.
    """
    kinds = {target.dtype for _, target in targets}
    direct = len(kinds) == 1 and (kinds == {dtype} or kinds | {dtype} <= _CASTABLE)
    shards = []
    for bounds, target in targets:
        extent, view = [stop - start for start, stop in bounds], None
        if direct:
            with contextlib.suppress(RuntimeError):
                view = target.view(extent)
        if view is None:
            view = target.new_empty(extent, dtype=target.dtype if direct else dtype)
            pending_copies.append((target, view))
        shards.append(Shard(view, shape, [start for start, _ in bounds]))
    return shards
