"""Attaches quantised replicas, and compares them with quantising the whole tensors."""

import numpy as np

import tensorway as tw
from rigs.quantized import BLOCKS, quantize, same_bits, scales_at
from rigs.sets import WAIT, AttachedSet, chunk


class QuantizedSet(AttachedSet):
    """Like an `AttachedSet`, but each matrix is held in `format`, and split between blocks."""

    def __init__(self, client, name, wholes, format, ranks=1, dim=0, shared=True, **options):
        self.name, self.format, self.handles, self._parts = name, format, [], []
        for rank in range(ranks):
            tensors, parts = {}, []
            for key, whole in wholes.items():
                is_matrix, slices = whole.ndim == 2, [slice(0, size) for size in whole.shape]
                if is_matrix:
                    side, size = BLOCKS[format][dim] or 1, whole.shape[dim]
                    own = chunk(-(-size // side), ranks, rank)
                    slices[dim] = slice(min(own.start * side, size), min(own.stop * side, size))
                make = client.empty if shared else np.zeros
                arrays = [make(x.shape, x.dtype) for x in self._expected(whole, tuple(slices))]
                shard = tw.Shard(arrays[0], whole.shape, [span.start for span in slices])
                tensors[key] = tw.Quantized(shard, arrays[1], format) if is_matrix else shard
                parts.append((key, tuple(slices), arrays))
            self._parts.append(parts)
            self.handles.append(
                client.attach(name, tensors, rank=rank, world_size=ranks, **options)
            )

    def check(self, version, wholes):
        for handle, parts in zip(self.handles, self._parts, strict=True):
            with handle.read(timeout=WAIT) as held:
                assert held == version
                for key, slices, arrays in (part for part in parts if part[0] in wholes):
                    expected = self._expected(wholes[key], slices)
                    for found, right in zip(arrays, expected, strict=True):
                        assert not arrays[0].size or same_bits(found, right), (handle, key)

    def _expected(self, whole, slices):
        if whole.ndim != 2:
            return [whole[slices]]
        codes, scales = quantize(whole, self.format)
        return [codes[slices], scales[scales_at(slices, self.format)]]
