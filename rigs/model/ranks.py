"""The real ranks of one set of the weights strand, all in this process."""

import contextlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tensorway as tw
from rigs.model.contents import SCALES, Spec, Values
from rigs.quantized import scales_at


class Ranks:
    def __init__(self, clients: Mapping[str, tw.Client], name: str, spec: Spec, size: int) -> None:
        self.handles: list[tw.TensorSet] = []
        self.arrays: list[Values] = []
        self._parts: list[tuple[slice, ...]] = []
        self._format, count = spec.router_format, len(spec.nodes)
        for rank, node in enumerate(spec.nodes):
            share = slice(size * rank // count, size * (rank + 1) // count)
            part = tuple(share if dim == spec.split else slice(0, size) for dim in range(2))
            shape, offset = tuple(s.stop - s.start for s in part), tuple(s.start for s in part)
            arrays = spec.allocate(shape, np.zeros if spec.staged else clients[node].empty)
            for array in arrays.values():
                array[...] = 0
            tensors = {n: tw.Shard(arrays[n], (size, size), offset, spec.dims) for n in spec.names}
            if SCALES in arrays:
                tensors["router"] = tw.Quantized(tensors["router"], arrays[SCALES], self._format)
            handle = clients[node].attach(
                name,
                tensors,
                rank=rank,
                world_size=count,
                snapshots=spec.snapshots,
                snapshot_dtype=spec.snapshot_dtype,
                **({"deltas": True} if spec.deltas else {}),  # Release 0.1.0 has no such option.
            )
            self.handles.append(handle)
            self.arrays.append(arrays)
            self._parts.append(part)

    def fill(self, values: Values) -> None:
        for arrays, part in zip(self.arrays, self._parts, strict=True):
            for name, array in arrays.items():
                array[...] = values[name][part]

    def differences(self, rank: int, values: Values) -> list[str]:
        """Names the tensors of this rank whose bytes are not those of `values`."""
        part, arrays = self._parts[rank], self.arrays[rank]
        own = {n: values[n][scales_at(part, self._format) if n == SCALES else part] for n in arrays}
        return [name for name in arrays if arrays[name].tobytes() != own[name].tobytes()]

    def save(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns each array of each rank, with a copy of it."""
        return [(array, array.copy()) for arrays in self.arrays for array in arrays.values()]

    @contextlib.contextmanager
    def writing(self, version: int, timeout: float) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for handle in self.handles:
                stack.enter_context(handle.write(version, timeout))
            yield


class OpenBlock:
    """Enters a `with` block on a thread of its own, and stays inside it until `leave`."""

    def __init__(self, block: contextlib.AbstractContextManager) -> None:
        self._block, self._thread = block, ThreadPoolExecutor(1)
        self._thread.submit(block.__enter__).result()

    def leave(self) -> None:
        with self._thread:
            self._thread.submit(self._block.__exit__, None, None, None).result()
