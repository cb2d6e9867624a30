"""`Receiver`, which updates the weights of one rank of an inference engine.

It is the part of an engine's adapter that is the same for every engine, and it uses only the public
API. Between updates the tensors belong to the engine, which may repack them, so the set then holds
no version and nobody is served from it.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from tensorway.client import Client, CopyResult, TensorSet, Transfer
from tensorway.core.errors import InputError, listed

Load = Callable[[list[tuple[str, Any]]], object]


class Receiver:
    """One rank of the engine `name`, which takes its weights from the set `source`.

    - `targets` maps the source's names to where their values go: whatever `Client.attach` takes for
      one name, or None for a tensor that the engine must load by itself.
    - `load` is called with lists of those tensors, as pairs of a name and a whole torch tensor on
      `device`, in the order of `targets`. A list takes at most `buffer_bytes`, unless it is a
      single tensor. `load` must copy what it wants to keep.
    - `timeout` is how many seconds each wait may take.

    Every rank of the engine makes the same calls. A `with` block closes the receiver at its end.
    """

    def __init__(
        self,
        client: Client,
        name: str,
        source: str,
        targets: Mapping[str, Any],
        *,
        load: Load | None = None,
        rank: int = 0,
        world_size: int = 1,
        device: Any = "cpu",
        buffer_bytes: int = 256 << 20,
        timeout: float | None = None,
    ) -> None:
        self.name, self.source = name, source
        self._client, self._load, self._device, self._timeout = client, load, device, timeout
        whole = [name for name, target in targets.items() if target is None]
        if whole and load is None:
            raise InputError(f"tensors {listed(whole)} have no target, so `load` is needed")
        self._offered = client.source_tensors(source, timeout) if whole else {}
        if missing := [name for name in whole if name not in self._offered]:
            raise InputError(f"{source} has no tensors named {listed(missing)}")
        first, *self._later_batches = self._in_batches(whole, buffer_bytes)
        # The first batch is part of the set, so it is broadcast and prefetched with the rest.
        self._buffers = self._allocate(first)
        direct = {name: target for name, target in targets.items() if target is not None}
        self._set = client.attach(name, direct | self._buffers, rank=rank, world_size=world_size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def receive(
        self, version: int | None = None, *, min_version: int | None = None, verify: bool = False
    ) -> int:
        """Fill the targets with one version, and return its number. The arguments are `pull`'s.

        The engine must not use its weights meanwhile, nor after a failure.
        """
        self.resume()
        self._wait(self._set.pull(self.source, version, min_version=min_version, verify=verify))
        return self.accept(verify=verify)

    def accept(self, *, verify: bool = False) -> int:
        """Do what is left of `receive`, once a `Client.copy` has filled the set `name`."""
        with self._set.read(self._timeout) as version:
            pass
        forget_version(self._set, version, self._timeout)
        if self._load is not None:
            if self._buffers:
                self._load(list(self._buffers.items()))
            for names in self._later_batches:
                self._load(self._pull_batch(names, version, verify))
        return version

    def prefetch(
        self, version: int | None = None, *, min_version: int | None = None, verify: bool = False
    ) -> Transfer:
        """Start fetching a version into host memory, while the engine goes on generating."""
        return self._set.prefetch(self.source, version, min_version=min_version, verify=verify)

    def reserve(self) -> str:
        """Allocate the memory of `prefetch`, and return its set's name for `Client.copy`."""
        self._wait(self._set.prefetch(self.source, tensors=[]))
        return f"{self.name}.prefetched"

    def suspend(self) -> None:
        """Unmap the targets, so that the engine can free their memory until the next update."""
        self._set.suspend(self._timeout)

    def resume(self) -> None:
        """Map the targets again after `suspend`. `receive` does that by itself."""
        self._set.resume(keep_version=False)

    def close(self) -> None:
        """Detach this rank, and free what it has prefetched. The client stays open."""
        self._set.close()
        self._buffers = {}

    def _in_batches(self, names: list[str], most_bytes: int) -> Iterator[list[str]]:
        """Split the names, in order. The first batch is empty if its tensor would not fit."""
        batch: list[str] = []
        size = 0
        for name in names:
            shape, dtype = self._offered[name]
            size += (nbytes := math.prod(shape) * _torch_dtype(dtype).itemsize)
            if size > most_bytes:
                yield batch
                batch, size = [], nbytes
            batch.append(name)
        yield batch

    def _allocate(self, names: list[str]) -> dict[str, Any]:
        buffers = {}
        for name in names:
            shape, dtype = self._offered[name]
            buffers[name] = _torch().empty(shape, dtype=_torch_dtype(dtype), device=self._device)
        return buffers

    def _pull_batch(self, names: list[str], version: int, verify: bool) -> list[tuple[str, Any]]:
        # Ranks may have different batches, so each pulls into a set of its own.
        buffers = self._allocate(names)
        with self._client.attach(
            f"{self.name}.batch-{self._set.rank}", buffers, rank=0, world_size=1
        ) as batch:
            self._wait(batch.pull(self.source, version, verify=verify))
        return list(buffers.items())

    def _wait(self, transfer: Transfer) -> CopyResult:
        try:
            return transfer.wait(self._timeout)
        finally:
            transfer.cancel()


class _AbandonError(Exception):
    """Ends a `write` without publishing it."""


def forget_version(tensors: TensorSet, number: int, timeout: float | None = None) -> None:
    """Wait for the set's readers, and leave it with no version, as its tensors are about to change.

    That is what a `write` does if its block raises. `number` must be one that the set could write.
    """
    with contextlib.suppress(_AbandonError), tensors.write(number, timeout):
        raise _AbandonError


def _torch() -> Any:
    import torch

    return torch


def _torch_dtype(name: str) -> Any:
    return getattr(_torch(), name)
