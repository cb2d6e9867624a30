"""Describes a rank's buffer as shards of the plain tensors that were packed into it.

`tensor` is the buffer that one tensor-parallel `rank` of `world_size` holds. It may itself be
sharded further, as a DTensor or Shards: then only what this process has of it is described.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorway.client.memory.collect import shards_of
from tensorway.client.view import is_torch
from tensorway.core.arguments import whole_number
from tensorway.core.errors import InputError
from tensorway.core.tensors.shard import Shard


def split(
    tensor: Any, *, dim: int = 0, rank: int, world_size: int, size: int | None = None
) -> list[Shard]:
    """A plain split along `dim`, as `torch.chunk` makes it. Give the whole `size` if uneven."""
    _check_rank(rank, world_size)
    size = _Buffer(tensor, dim).length * world_size if size is None else size
    return fused(tensor, {"size": size}, dim=dim, rank=rank, world_size=world_size)["size"]


def fused(
    tensor: Any, sizes: Mapping[str, int], *, dim: int = 0, rank: int = 0, world_size: int = 1
) -> dict[str, list[Shard]]:
    """This rank's chunk of each of several tensors, end to end, as of gate and up projections.

    `sizes` has each tensor's name and whole size along `dim`, in the buffer's order.
    """
    _check_rank(rank, world_size)
    buffer, parts = _Buffer(tensor, dim), {}
    for name, size in sizes.items():
        step = -(-_count(size, f"the size {name!r}", least=0) // world_size)
        parts[name] = buffer.take(range(size)[rank * step : (rank + 1) * step], size)
    if buffer.used != buffer.length:
        raise InputError(
            f"rank {rank} of {world_size} holds {buffer.used} of {dict(sizes)}, but dimension "
            f"{dim} of its buffer {buffer.shape} has {buffer.length}"
        )
    return parts


def fused_qkv(
    tensor: Any,
    names: Sequence[str],
    *,
    heads: int,
    kv_heads: int,
    dim: int = 0,
    rank: int = 0,
    world_size: int = 1,
    interleaved: bool = False,
) -> dict[str, list[Shard]]:
    """This rank's query heads, then its key heads, then its value heads, under three `names`.

    With fewer KV heads than ranks, neighbouring ranks hold the same one. `interleaved` is
    Megatron's order: each KV head's queries, its key and its value, then the next head's.
    """
    if isinstance(names, str) or not len(names) == len(set(names)) == 3:
        raise InputError(f"names must be those of the query, key and value, not {names!r}")
    queries, keys = _heads_of(rank, world_size, heads, kv_heads)
    buffer = _Buffer(tensor, dim)
    width, rest = divmod(buffer.length, len(queries) + 2 * len(keys))
    if rest:
        raise InputError(
            f"dimension {dim} of {buffer.shape} is not {len(queries)} query heads and twice "
            f"{len(keys)} KV heads of one size"
        )
    parts: dict[str, list[Shard]] = {name: [] for name in names}
    groups = len(keys) if interleaved else 1
    for group in range(groups):
        for name, held, total in zip(
            names, (queries, keys, keys), (heads, kv_heads, kv_heads), strict=True
        ):
            rows = len(held) // groups * width
            first = held.start * width + group * rows
            parts[name] += buffer.take(range(first, first + rows), total * width)
    return parts


def padded(tensor: Any, size: int, *, dim: int = 0, rank: int = 0) -> list[Shard]:
    """A tensor of `size` that was padded, then split evenly, as a vocabulary is.

    The padding is neither read nor written.
    """
    buffer = _Buffer(tensor, dim)
    start = _count(rank, "rank", least=0) * buffer.length
    return buffer.take(range(_count(size, "size"))[start : start + buffer.length], size)


def stacked(tensor: Any, names: Iterable[str]) -> dict[str, list[Shard]]:
    """Tensors that are stacked along the first dimension, as experts are, each under its name.

    The results can be given to the other helpers, for experts that are also fused or split.
    """
    buffer, every = _Buffer(tensor, 0), list(names)
    if len(buffer.shape) < 2:
        raise InputError(f"a stack needs at least two dimensions, and this is {buffer.shape}")
    if isinstance(names, str) or not len(every) == len(set(every)) == buffer.length:
        raise InputError(f"a stack of shape {buffer.shape} needs {buffer.length} different names")
    return {name: [_unstacked(shard) for shard in buffer.take(range(1), 1)] for name in every}


def _unstacked(shard: Shard) -> Shard:
    data, shape = shard.data, shard.shape[1:]
    # With no row, this one of the stack lies on another process.
    view = data[0] if data.shape[0] else data.reshape((0,) * len(shape))
    return Shard(view, shape, shard.offset[1:], shard.dims[1:])


class _Buffer:
    """Hands out consecutive stretches of one dimension."""

    def __init__(self, tensor: Any, dim: int) -> None:
        self._shards = shards_of(tensor)
        if not self._shards:
            raise InputError("this process holds no shard of the tensor")
        self.shape = self._shards[0].shape
        if not -len(self.shape) <= whole_number(dim, "dim") < len(self.shape):
            raise InputError(f"a tensor of shape {self.shape} has no dimension {dim}")
        self._dim = dim % len(self.shape)
        self.length, self.used = self.shape[dim], 0

    def take(self, indices: range, size: int) -> list[Shard]:
        """The next stretch, as these `indices` of a tensor whose dimension has `size`."""
        dim, start = self._dim, self.used
        self.used += len(indices)
        taken = []
        for shard in self._shards:
            at, data = shard.offset[dim], shard.data
            low, high = max(start, at), min(self.used, at + data.shape[dim])
            index = slice(low - at, high - at) if low < high else slice(0)
            view = (data.detach() if is_torch(data) else data)[(slice(None),) * dim + (index,)]
            offset = indices.start + low - start if low < high else 0
            place = _with(shard.shape, dim, size), _with(shard.offset, dim, offset)
            taken.append(Shard(view, *place, shard.dims))
        # One empty shard stays, so that the name is still known and the result still has a shape.
        return [shard for shard in taken if shard.data.shape[dim]] or taken[:1]


def _heads_of(rank: int, world_size: int, heads: int, kv_heads: int) -> tuple[range, range]:
    _check_rank(rank, world_size)
    if _count(heads, "heads") % _count(kv_heads, "kv_heads"):
        raise InputError(f"{heads} heads cannot be grouped under {kv_heads} KV heads")
    if heads % world_size or max(kv_heads, world_size) % min(kv_heads, world_size):
        raise InputError(
            f"{heads} heads and {kv_heads} KV heads cannot be split evenly over {world_size} ranks"
        )
    queries, first = heads // world_size, rank * kv_heads // world_size
    keys = range(first, first + max(kv_heads // world_size, 1))
    return range(rank * queries, (rank + 1) * queries), keys


def _check_rank(rank: int, world_size: int) -> None:
    if _count(rank, "rank", least=0) >= _count(world_size, "world_size"):
        raise InputError(f"there is no rank {rank} with world_size={world_size}")


def _count(value: int, what: str, least: int = 1) -> int:
    if whole_number(value, what) < least:
        raise InputError(f"{what} must be at least {least}, not {value}")
    return value


def _with(values: tuple[int, ...], dim: int, value: int) -> tuple[int, ...]:
    return (*values[:dim], value, *values[dim + 1 :])
