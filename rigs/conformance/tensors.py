"""Short ways to write layouts, and the whole tensors that every expected value is cut from."""

import zlib
from functools import lru_cache

import numpy as np

from rigs.planner.builders import chunk_box
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.layout import Holding, RankLayout, SetLayout


def held(cluster, name, devices, shapes, boxes, dtype=DType.float32, dims=()):
    """Builds a set's layout on `devices`, such as "a0 a1".

    `boxes(tensor, shape, rank)` returns the (offset, extent) of each shard that the rank holds.
    """
    ranks = []
    for rank in range(len(devices.split())):
        holdings = {}
        for tensor, shape in shapes.items():
            if own := boxes(tensor, shape, rank):
                kind = dtype[tensor] if isinstance(dtype, dict) else dtype
                holdings[tensor] = Holding(kind, shape, tuple(Box(*box) for box in own), dims)
        ranks.append(RankLayout.of(holdings))
    return SetLayout(name, tuple(ranks), tuple(map(cluster.device, devices.split())))


def split(cluster, name, devices, shapes, dim=None, dtype=DType.float32, dims=()):
    def boxes(tensor, shape, rank):
        return [chunk_box(shape, dim, rank, len(devices.split()))]

    return held(cluster, name, devices, shapes, boxes, dtype, dims)


@lru_cache(maxsize=4096)
def _random_bits(name, shape, dtype):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    size = int(np.prod(shape)) * dtype.itemsize
    return np.frombuffer(rng.bytes(size), np.uint8).view(dtype.numpy).reshape(shape)


def random_bits(name, holding):
    """Returns a tensor of random bit patterns, NaNs included, that depends on its name.

    Named dimensions are generated in sorted order, so holdings that order them differently agree.
    """
    order = np.argsort(holding.dims) if holding.dims else np.arange(len(holding.shape))
    shape = tuple(holding.shape[dim] for dim in order)
    return _random_bits(name, shape, holding.dtype).transpose(np.argsort(order))


def torch_cast(values, dtype):
    import torch

    bits = torch.from_numpy(values.view(f"i{values.itemsize}").copy())
    cast = bits.view(getattr(torch, values.dtype.name)).to(getattr(torch, dtype.name))
    return cast.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype.numpy)


def hard_floats(dtype):
    """Returns values that are hard to round, and no NaN.

    They are all the 16-bit values and, in wider dtypes, the ties between those and their
    neighbours.
    """
    every = np.arange(1 << 16, dtype=np.uint16)
    with np.errstate(all="ignore"):
        if dtype.itemsize == 2:
            values = every.view(dtype.numpy)
        else:
            kinds = (DType.float16, DType.bfloat16)
            exact = np.concatenate([every.view(kind.numpy).astype(np.float64) for kind in kinds])
            edges = [65520.0, -65520.0, 2.0**128 - 2.0**119, 2.0**128 - 2.0**103, 2.0**-150, 1e300]
            ties = np.append((exact[1:] + exact[:-1]) / 2, edges).astype(dtype.numpy)
            near = [np.nextafter(ties, dtype.numpy.type(side)) for side in (-np.inf, np.inf)]
            values = np.concatenate([exact.astype(dtype.numpy), ties, *near])
        return values[~np.isnan(values)]
