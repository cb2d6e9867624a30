"""Describes one buffer of a rank as shards of the separate tensors that it contains.

Users pass the results to `Client.attach`. In each helper, `tensor` is the buffer that one
tensor-parallel `rank` of `world_size` holds. If that buffer is itself sharded, as a DTensor or a
list of `Shard`s, only this process's part is described. The results are views, never copies. If
the buffer is a `Quantized`, its scales are cut along with its codes.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorway.client.memory.collect import shards_of
from tensorway.client.view import is_torch
from tensorway.core.arguments import whole_number
from tensorway.core.errors import InputError
from tensorway.core.tensors.quantized import WHOLE, QuantizedShard
from tensorway.core.tensors.shard import Shard


def split(
    tensor: Any, *, dim: int = 0, rank: int, world_size: int, size: int | None = None
) -> list[Shard]:
    """Describe `tensor` as chunk number `rank` of a tensor that `torch.chunk` split along `dim`.

    `size` is the whole tensor's size along `dim`. It is needed only if the split is uneven.
    """
    _check_rank(rank, world_size)
    size = _BufferCursor(tensor, dim).length * world_size if size is None else size
    return fused(tensor, {"size": size}, dim=dim, rank=rank, world_size=world_size)["size"]


def fused(
    tensor: Any, sizes: Mapping[str, int], *, dim: int = 0, rank: int = 0, world_size: int = 1
) -> dict[str, list[Shard]]:
    """Describe a buffer that holds this rank's chunk of several tensors, one after another.

    A fused gate and up projection is an example. `sizes` maps each tensor's name to its whole size
    along `dim`, in the buffer's order. The result maps the same names to their shards.
    """
    _check_rank(rank, world_size)
    buffer, parts = _BufferCursor(tensor, dim), {}
    for name, size in sizes.items():
        step = -(-_at_least(size, f"the size {name!r}", least=0) // world_size)
        parts[name] = buffer.take(range(size)[rank * step : (rank + 1) * step], size, name)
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
    """Describe a buffer that holds this rank's query heads, then its key and its value heads.

    `names` are the three tensors' names, and the keys of the result. `heads` and `kv_heads` count
    the whole model's heads. With fewer KV heads than ranks, neighbouring ranks hold the same one.
    `interleaved` selects Megatron's order: one KV head's queries, key and value, then the next
    head's.
    """
    if isinstance(names, str) or not len(names) == len(set(names)) == 3:
        raise InputError(f"names must be those of the query, key and value, not {names!r}")
    queries, keys = _heads_of(rank, world_size, heads, kv_heads)
    buffer = _BufferCursor(tensor, dim)
    width, remainder = divmod(buffer.length, len(queries) + 2 * len(keys))
    if remainder:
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
            parts[name] += buffer.take(range(first, first + rows), total * width, name)
    return parts


def padded(tensor: Any, size: int, *, dim: int = 0, rank: int = 0) -> list[Shard]:
    """Describe this rank's share of a tensor that was padded and then split evenly.

    A vocabulary is an example. `size` is the size along `dim` without the padding, which is neither
    read nor written.
    """
    buffer = _BufferCursor(tensor, dim)
    start = _at_least(rank, "rank", least=0) * buffer.length
    return buffer.take(range(_at_least(size, "size"))[start : start + buffer.length], size)


def stacked(tensor: Any, names: Iterable[str]) -> dict[str, list[Shard]]:
    """Describe each index of the buffer's first dimension as its own tensor, such as an expert.

    The result maps each of `names` to its shards. Pass those to the other helpers if the experts
    are also fused or split.
    """
    buffer, all_names = _BufferCursor(tensor, 0), list(names)
    if len(buffer.shape) < 2:
        raise InputError(f"a stack needs at least two dimensions, and this is {buffer.shape}")
    if isinstance(names, str) or not len(all_names) == len(set(all_names)) == buffer.length:
        raise InputError(f"a stack of shape {buffer.shape} needs {buffer.length} different names")
    return {
        name: [_drop_first_dim(shard) for shard in buffer.take(range(1), 1)] for name in all_names
    }


def _drop_first_dim(shard: Shard) -> Shard:
    data, shape = shard.data, shard.shape[1:]
    # A shard with no rows means that another process holds this tensor of the stack.
    view = data[0] if data.shape[0] else data.reshape((0,) * len(shape))
    matrix = Shard(view, shape, shard.offset[1:], shard.dims[1:])
    if not isinstance(shard, QuantizedShard):
        return matrix
    if len(shape) < 2:
        raise InputError(f"{shard.format} is for matrices, and this is a stack of {shape}")
    scales = shard.scales[0] if data.shape[0] else shard.scales.reshape((0,) * len(shape))
    return QuantizedShard(matrix, scales, shard.format)


def _slice(array: Any, dim: int, index: slice) -> Any:
    return (array.detach() if is_torch(array) else array)[(slice(None),) * dim + (index,)]


def _slice_scales(shard: QuantizedShard, dim: int, index: slice, name: str) -> Any:
    """Return the scales of the codes at `index`, which must begin at the edge of a block."""
    side = ((1,) * (len(shard.shape) - 2) + shard.format.block)[dim]
    if (index.start or 0) % side:
        blocks = "rows" if side == WHOLE else f"blocks of {side}"
        raise InputError(
            f"tensor {name!r} begins at {index.start} of dimension {dim} of its buffer, which is "
            f"not aligned to the {blocks} that share a scale in {shard.format}"
        )
    return _slice(shard.scales, dim, slice((index.start or 0) // side, -(-index.stop // side)))


class _BufferCursor:
    """Walks along one dimension of a buffer, and cuts it into consecutive parts."""

    def __init__(self, tensor: Any, dim: int) -> None:
        self._shards = shards_of(tensor)
        if not self._shards:
            raise InputError("this process holds no shard of the tensor")
        self.shape = self._shards[0].shape
        if not -len(self.shape) <= whole_number(dim, "dim") < len(self.shape):
            raise InputError(f"a tensor of shape {self.shape} has no dimension {dim}")
        self._dim = dim % len(self.shape)
        self.length, self.used = self.shape[dim], 0

    def take(self, indices: range, size: int, name: str = "") -> list[Shard]:
        """Return the next part, as the `indices` of a global tensor whose dimension has `size`."""
        dim, start = self._dim, self.used
        self.used += len(indices)
        taken = []
        for shard in self._shards:
            at, data = shard.offset[dim], shard.data
            low, high = max(start, at), min(self.used, at + data.shape[dim])
            index = slice(low - at, high - at) if low < high else slice(0)
            offset = indices.start + low - start if low < high else 0
            place = _replace_at(shard.shape, dim, size), _replace_at(shard.offset, dim, offset)
            part = Shard(_slice(data, dim, index), *place, shard.dims)
            if isinstance(shard, QuantizedShard):
                part = QuantizedShard(part, _slice_scales(shard, dim, index, name), shard.format)
            taken.append(part)
        # Drop empty shards, but keep one if all are empty, so that the tensor keeps its shape.
        return [shard for shard in taken if shard.data.shape[dim]] or taken[:1]


def _heads_of(rank: int, world_size: int, heads: int, kv_heads: int) -> tuple[range, range]:
    """Return the query heads and the KV heads that this rank holds."""
    _check_rank(rank, world_size)
    if _at_least(heads, "heads") % _at_least(kv_heads, "kv_heads"):
        raise InputError(f"{heads} heads cannot be grouped under {kv_heads} KV heads")
    if heads % world_size or max(kv_heads, world_size) % min(kv_heads, world_size):
        raise InputError(
            f"{heads} heads and {kv_heads} KV heads cannot be split evenly over {world_size} ranks"
        )
    queries, first = heads // world_size, rank * kv_heads // world_size
    keys = range(first, first + max(kv_heads // world_size, 1))
    return range(rank * queries, (rank + 1) * queries), keys


def _check_rank(rank: int, world_size: int) -> None:
    if _at_least(rank, "rank", least=0) >= _at_least(world_size, "world_size"):
        raise InputError(f"there is no rank {rank} with world_size={world_size}")


def _at_least(value: int, what: str, least: int = 1) -> int:
    if whole_number(value, what) < least:
        raise InputError(f"{what} must be at least {least}, not {value}")
    return value


def _replace_at(values: tuple[int, ...], dim: int, value: int) -> tuple[int, ...]:
    return (*values[:dim], value, *values[dim + 1 :])
