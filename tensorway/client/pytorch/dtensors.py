"""Works out which boxes of a DTensor this process holds, and its default rank.

`collect` and `Client.attach` call it. It reads only a DTensor's metadata, and starts no collective.
If the result disagrees with the local tensor's shape, it raises rather than guesses.
"""

import itertools
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from tensorway.client.pytorch.tensors import is_dtensor, unwrapped
from tensorway.core.errors import InputError
from tensorway.core.tensors.shard import Shard


class _Split(NamedTuple):
    """One mesh axis splits a dimension into `parts`, and this process holds number `part`."""

    parts: int
    part: int
    # A strided split first divides the dimension into blocks, and takes its part of each.
    blocks: int = 1


def shards_of_dtensor(tensor: Any) -> list[Shard]:
    """Return this process's shards. A strided placement can give several."""
    spec = tensor._spec
    coordinate = spec.mesh.get_coordinate()
    if coordinate is None:
        return []
    shape, local = tuple(spec.shape), unwrapped(tensor._local_tensor)
    mesh = tuple(zip(spec.mesh.shape, coordinate, strict=True))
    order = tuple(getattr(spec, "shard_order", None) or ())
    ranges = _held_ranges(shape, tuple(spec.placements), mesh, order)
    extent = tuple(sum(map(len, each)) for each in ranges)
    # torch may give an empty shard any empty shape, so use the one that we computed.
    if 0 in extent and not local.numel():
        return [Shard(local.detach().view(extent), shape)]
    if extent != local.shape:
        raise InputError(
            f"its local shape is {tuple(local.shape)}, but {spec.placements} of {shape} gives "
            f"this rank {extent}: describe it with Shard"
        )
    if all(len(each) == 1 for each in ranges):
        return [Shard(local, shape, [each[0].start for each in ranges])]
    return [
        Shard(local.detach()[index], shape, offset)
        for index, offset in (
            zip(*box, strict=True) for box in itertools.product(*map(_local_slices, ranges))
        )
    ]


def mesh_position(tensors: Iterable[Any]) -> tuple[int, int] | None:
    """Return this process's rank and world size in the DTensors' meshes, or None if none."""
    meshes = list({id(t.device_mesh): t.device_mesh for t in tensors if is_dtensor(t)}.values())
    if not meshes:
        return None
    members = [set(mesh.mesh.flatten().tolist()) for mesh in meshes]
    ranks = set().union(*members)
    if ranks not in members:
        ranks = _enclosing_submesh(meshes, ranks)
    me = torch.distributed.get_rank()
    if me not in ranks:
        raise InputError(f"process {me} is in no DTensor's mesh: give rank and world_size")
    return sorted(ranks).index(me), len(ranks)


def _enclosing_submesh(meshes: list[Any], ranks: set[int]) -> set[int]:
    """Return the processes of the smallest submesh that contains all of `ranks`.

    If some tensors lie on this process's row of a mesh and others on its column, the set spans the
    whole mesh, and not just that row and column.
    """
    roots = set(map(_root_of, meshes))
    if len(roots) > 1:
        raise InputError("the DTensors lie on unrelated meshes: give rank and world_size")
    (root,) = roots
    grid = root.mesh
    for axis, used in enumerate(torch.isin(grid, grid.new_tensor(list(ranks))).nonzero().T):
        grid = grid.index_select(axis, used.unique())
    return set(grid.flatten().tolist())


def _root_of(mesh: Any) -> Any:
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return torch.distributed.device_mesh._mesh_resources.get_root_mesh(mesh)  # older torch


@lru_cache(4096)
def _held_ranges(
    shape: tuple[int, ...],
    placements: tuple[Any, ...],
    mesh: tuple[tuple[int, int], ...],
    order: tuple[Any, ...],
) -> list[list[range]]:
    """For each dimension, the global indices that the local tensor holds, in its order."""
    splits: dict[int, dict[int, _Split]] = {dim: {} for dim in range(len(shape))}
    for axis, placement in enumerate(placements):
        if placement.is_partial():
            raise InputError(
                f"its placement on mesh axis {axis} is Partial, so no rank holds its values: "
                "redistribute it first"
            )
        if hasattr(placement, "dim"):
            blocks = int(getattr(placement, "split_factor", 1))
            splits[placement.dim % len(shape)][axis] = _Split(*mesh[axis], blocks)
        elif not placement.is_replicate():
            raise InputError(f"its placement {placement!r} is unknown: describe it with Shard")
    stated = {entry.tensor_dim: entry.mesh_dims for entry in order}
    held = []
    for dim, size in enumerate(shape):
        plain = all(split.blocks == 1 for split in splits[dim].values())
        axes = stated[dim] if plain and dim in stated else splits[dim]
        ranges = [range(size)]
        for split in _in_applied_order([splits[dim][axis] for axis in axes]):
            if (
                split.blocks > 1
                and size % (split.blocks * split.parts)
                and torch.__version__ < "2.10"
            ):
                raise InputError(
                    f"torch before 2.10 lays out an uneven strided shard of dimension {dim} "
                    "in its own way: describe it with Shard"
                )
            ranges = _apply_split(split, ranges)
        held.append(ranges)
    return held


def _in_applied_order(splits: list[_Split]) -> list[_Split]:
    """Return a dimension's splits in the order in which to apply them.

    If a strided split has as many blocks as later axes have parts, as with FSDP2 over tensor
    parallelism, it is really a plain split that comes after theirs.
    """
    ordered: list[_Split] = []
    for split in reversed(splits):
        made = [math.prod(each.parts for each in ordered[:n]) for n in range(len(ordered) + 1)]
        if split.blocks in made:
            ordered.insert(made.index(split.blocks), split._replace(blocks=1))
        else:
            ordered.insert(0, split)
    return ordered


def _apply_split(split: _Split, ranges: list[range]) -> list[range]:
    """Return the global indices that this process keeps when `ranges` are split once more."""
    whole, kept = range(sum(map(len, ranges))), list[range]()
    for block in range(split.blocks):
        wanted = _chunk(_chunk(whole, split.blocks, block), split.parts, split.part)
        for span, (local, _) in zip(ranges, _local_slices(ranges), strict=True):
            piece = span[max(wanted.start - local.start, 0) : max(wanted.stop - local.start, 0)]
            if piece and kept and kept[-1].stop == piece.start:
                kept[-1] = range(kept[-1].start, piece.stop)
            elif piece:
                kept.append(piece)
    return kept


def _chunk(indices: range, parts: int, part: int) -> range:
    size = -(-len(indices) // parts)
    return indices[part * size : (part + 1) * size]


def _local_slices(ranges: list[range]) -> list[tuple[slice, int]]:
    """Return each range's slice of the local tensor, and its offset in the global tensor."""
    stops = itertools.accumulate(map(len, ranges))
    return [(slice(at - len(span), at), span.start) for span, at in zip(ranges, stops, strict=True)]
