"""Which boxes of a DTensor this rank holds, and where the rank stands among the meshes."""

import itertools
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from tensorway.client.pytorch.tensors import is_dtensor, unwrapped
from tensorway.core.errors import InputError
from tensorway.core.tensors.shard import Shard


class _Cut(NamedTuple):
    """One axis of the mesh, splitting one dimension."""

    parts: int
    part: int
    blocks: int = 1  # a strided cut takes its part of each of this many blocks


def shards_of_dtensor(tensor: Any) -> list[Shard]:
    spec = tensor._spec
    coordinate = spec.mesh.get_coordinate()
    if coordinate is None:
        return []
    shape, local = tuple(spec.shape), unwrapped(tensor._local_tensor)
    mesh = tuple(zip(spec.mesh.shape, coordinate, strict=True))
    order = tuple(getattr(spec, "shard_order", None) or ())
    runs = _held_runs(shape, tuple(spec.placements), mesh, order)
    extent = tuple(sum(map(len, each)) for each in runs)
    if 0 in extent and not local.numel():  # torch gives an empty shard any shape that is empty
        return [Shard(local.detach().view(extent), shape)]
    if extent != local.shape:
        raise InputError(
            f"its local shape is {tuple(local.shape)}, but {spec.placements} of {shape} gives "
            f"this rank {extent}: describe it with Shard"
        )
    if all(len(each) == 1 for each in runs):
        return [Shard(local, shape, [each[0].start for each in runs])]
    return [
        Shard(local.detach()[index], shape, offset)
        for index, offset in (
            zip(*box, strict=True) for box in itertools.product(*map(_laid, runs))
        )
    ]


def mesh_position(tensors: Iterable[Any]) -> tuple[int, int] | None:
    """This process's rank among the DTensors' processes, and their count; None with no DTensor."""
    meshes = list({id(t.device_mesh): t.device_mesh for t in tensors if is_dtensor(t)}.values())
    if not meshes:
        return None
    members = [set(mesh.mesh.flatten().tolist()) for mesh in meshes]
    ranks = set().union(*members)
    if ranks not in members:
        ranks = _spanned(meshes, ranks)
    me = torch.distributed.get_rank()
    if me not in ranks:
        raise InputError(f"process {me} is in no DTensor's mesh: give rank and world_size")
    return sorted(ranks).index(me), len(ranks)


def _spanned(meshes: list[Any], ranks: set[int]) -> set[int]:
    """A row and a column of a mesh tie all its processes together, not just their own."""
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
    return torch.distributed.device_mesh._mesh_resources.get_root_mesh(mesh)  # an older torch


@lru_cache(4096)
def _held_runs(
    shape: tuple[int, ...],
    placements: tuple[Any, ...],
    mesh: tuple[tuple[int, int], ...],
    order: tuple[Any, ...],
) -> list[list[range]]:
    """For each dimension, the global indices that the local tensor holds, in its order."""
    cuts: dict[int, dict[int, _Cut]] = {dim: {} for dim in range(len(shape))}
    for axis, placement in enumerate(placements):
        if placement.is_partial():
            raise InputError(
                f"its placement on mesh axis {axis} is Partial, so no rank holds its values: "
                "redistribute it first"
            )
        if hasattr(placement, "dim"):
            blocks = int(getattr(placement, "split_factor", 1))
            cuts[placement.dim % len(shape)][axis] = _Cut(*mesh[axis], blocks)
        elif not placement.is_replicate():
            raise InputError(f"its placement {placement!r} is unknown: describe it with Shard")
    stated = {entry.tensor_dim: entry.mesh_dims for entry in order}
    held = []
    for dim, size in enumerate(shape):
        plain = all(cut.blocks == 1 for cut in cuts[dim].values())
        axes = stated[dim] if plain and dim in stated else cuts[dim]
        runs = [range(size)]
        for cut in _in_order([cuts[dim][axis] for axis in axes]):
            if cut.blocks > 1 and size % (cut.blocks * cut.parts) and torch.__version__ < "2.10":
                raise InputError(
                    f"torch before 2.10 lays out an uneven strided shard of dimension {dim} "
                    "in its own way: describe it with Shard"
                )
            runs = _apply(cut, runs)
        held.append(runs)
    return held


def _in_order(cuts: list[_Cut]) -> list[_Cut]:
    """A strided cut whose blocks are later axes' parts is a plain cut, made after theirs."""
    ordered: list[_Cut] = []
    for cut in reversed(cuts):
        made = [math.prod(each.parts for each in ordered[:n]) for n in range(len(ordered) + 1)]
        if cut.blocks in made:
            ordered.insert(made.index(cut.blocks), cut._replace(blocks=1))
        else:
            ordered.insert(0, cut)
    return ordered


def _apply(cut: _Cut, runs: list[range]) -> list[range]:
    whole, kept = range(sum(map(len, runs))), list[range]()
    for block in range(cut.blocks):
        wanted = _chunk(_chunk(whole, cut.blocks, block), cut.parts, cut.part)
        for run, (local, _) in zip(runs, _laid(runs), strict=True):
            piece = run[max(wanted.start - local.start, 0) : max(wanted.stop - local.start, 0)]
            if piece and kept and kept[-1].stop == piece.start:
                kept[-1] = range(kept[-1].start, piece.stop)
            elif piece:
                kept.append(piece)
    return kept


def _chunk(indices: range, parts: int, part: int) -> range:
    size = -(-len(indices) // parts)
    return indices[part * size : (part + 1) * size]


def _laid(runs: list[range]) -> list[tuple[slice, int]]:
    """Each run's place in the local tensor, and its offset in the global one."""
    stops = itertools.accumulate(map(len, runs))
    return [(slice(at - len(run), at), run.start) for run, at in zip(runs, stops, strict=True)]
