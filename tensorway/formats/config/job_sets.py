"""Works out a job's sets on a given cluster: their names, their devices and their layouts.

`submit` and `plan` call it once they know the topology. It reads no file and calls no daemon.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import prod

from tensorway.core.cluster.topology import DeviceId, Topology
from tensorway.core.errors import InputError, listed
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.layout import Holding, RankLayout, SetLayout
from tensorway.formats.boxes import uncovered
from tensorway.formats.checkpoints.data_dir import is_url
from tensorway.formats.checkpoints.files import Strided
from tensorway.formats.config.dtype_rules import choose_rules
from tensorway.formats.config.job import Job, SetSpec, matches
from tensorway.formats.config.layout_rules import rank_layouts
from tensorway.formats.config.quantize_rules import check_aligned, quantized, unquantized

_NODE = "{node}"


@dataclass(frozen=True, eq=False)
class JobSet:
    """One set of a job. `devices` is empty if the set is already attached."""

    spec: SetSpec
    name: str
    devices: tuple[DeviceId, ...]
    mesh: tuple[int, ...]
    save: str
    save_model: str

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(device.node for device in self.devices))

    @property
    def folders(self) -> list[str]:
        return [folder for folder in (self.save, self.save_model) if folder]


def expand(job: Job, topology: Topology) -> list[JobSet]:
    """Returns the source, then the destinations, with a set for each node that a glob matches."""
    sets: dict[str, JobSet] = {}
    for spec in (job.source, *job.destinations):
        for job_set in _one_per_node(spec, topology) if spec.nodes else [_single_set(spec)]:
            if sets.setdefault(job_set.name, job_set) is not job_set:
                raise spec.fields["name"].error(f"the job has two sets named {job_set.name!r}")
            with spec.fields.get("devices", spec.location).locating_errors():
                for device in job_set.devices:
                    topology.device(device)
            if job_set.save_model and len(job_set.nodes) > 1:
                raise spec.fields["save_model"].error(
                    f"a model is saved from one node, and this set is on {listed(job_set.nodes)}"
                )
    return list(sets.values())


def lay_out(sets: Sequence[JobSet], tensors: Mapping[str, Holding]) -> dict[str, SetLayout]:
    """Returns the layout of each set that the job creates.

    Equal replicas share the same rank layouts, so those are computed once.
    """
    shared: dict[tuple[SetSpec, tuple[int, ...]], tuple[RankLayout, ...]] = {}
    layouts = {}
    for job_set in sets:
        if job_set.devices:
            key = (job_set.spec, job_set.mesh)
            if key not in shared:
                shared[key] = _ranks(tensors, job_set.spec, job_set.mesh)
            layouts[job_set.name] = SetLayout(job_set.name, shared[key], job_set.devices)
    return layouts


def check_stored(source: SetLayout, stored: Mapping[str, RankLayout]) -> None:
    """Checks that the files on each source node hold every box that its ranks must load."""
    covered: set[tuple[Holding, Holding]] = set()
    for device, rank in zip(source.devices, source.ranks, strict=True):
        files = stored[device.node]
        for name, holding in rank.items():
            if name not in files.catalog.index:
                raise InputError(f"tensor {name!r} is not in the files on node {device.node!r}")
            found = files.holding(name)
            if (holding, found) in covered:
                continue
            if (found.dtype, found.shape) != (holding.dtype, holding.shape):
                raise InputError(
                    f"tensor {name!r} is {found.dtype} {found.shape} on node {device.node!r}, "
                    f"and {holding.dtype} {holding.shape} on another"
                )
            if missing := uncovered(holding.boxes[0], found.boxes):
                raise InputError(
                    f"no file on node {device.node!r} holds {missing} of tensor {name!r}: "
                    "is a rank file missing?"
                )
            covered.add((holding, found))


def rereading_warning(spec: SetSpec, source: SetLayout) -> str | None:
    """Warns of a layout that has a store serve the same bytes several times.

    Each rank fetches its shard by itself, with whatever lies between the shard's rows.
    """
    if not is_url(spec.load):
        return None
    fetched = sum(
        Strided.row_major(0, x.shape, x.dtype.itemsize).span(x.boxes[0].extent, x.dtype.itemsize)
        for rank in source.ranks
        for _, x in rank.items()
        if x.boxes[0].size
    )
    size = sum(prod(x.shape) * x.dtype.itemsize for x in source.tensors.values())
    if fetched <= 1.5 * size:
        return None
    return spec.fields["load"].locate(
        f"this layout fetches the checkpoint about {fetched / size:.1f} times. To fetch it once, "
        'give the source the layout {"*": 0}, and let a destination have the one that you need'
    )


def check_saves_apart(sets: Sequence[JobSet], one_disk: bool) -> None:
    """Refuses two sets that save to the same folder, where they would overwrite each other.

    Equal replicas may share a folder, because they write equal files. `one_disk` says that all
    nodes see the same file system.
    """
    taken: dict[tuple[str, str], tuple[JobSet, str]] = {}
    for job_set in sets:
        for key, path in (("save", job_set.save), ("save_model", job_set.save_model)):
            for node in job_set.nodes if path else ():
                folder = (
                    ("", os.path.realpath(path)) if one_disk else (node, os.path.normpath(path))
                )
                other, other_key = taken.setdefault(folder, (job_set, key))
                if (other.spec, other.mesh, other_key) != (job_set.spec, job_set.mesh, key):
                    message = f"{path} is also the {other_key!r} folder of {other.name!r}"
                    raise job_set.spec.fields[key].error(message)


def _single_set(spec: SetSpec) -> JobSet:
    for key in ("name", "save", "save_model"):
        if _NODE in getattr(spec, key):
            raise spec.fields[key].error(f"{_NODE} has a meaning only with 'nodes'")
    return JobSet(spec, spec.name, spec.devices, spec.mesh, spec.save, spec.save_model)


def _one_per_node(spec: SetSpec, topology: Topology) -> Iterator[JobSet]:
    matched: set[str] = set()
    for glob in spec.nodes:
        found = {node for node in topology.by_name if matches(node, glob)}
        if not found:
            known = listed(topology.by_name) or "none"
            raise spec.fields["nodes"].error(f"{glob!r} matches no node: the nodes are {known}")
        matched |= found
    name = spec.name if _NODE in spec.name else f"{spec.name}-{_NODE}"
    for node in map(topology.node, sorted(matched)):
        default_devices = [device for device in node.devices if device.is_gpu] or node.devices
        devices = tuple(
            DeviceId(node.name, device.name) for device in spec.devices or default_devices
        )
        if not devices:
            raise spec.location.error(f"node {node.name!r} lists no devices: give 'devices' here")
        named = (x.replace(_NODE, node.name) for x in (name, spec.save, spec.save_model))
        set_name, save, save_model = named
        yield JobSet(spec, set_name, devices, spec.mesh or (len(devices),), save, save_model)


def _ranks(
    tensors: Mapping[str, Holding], spec: SetSpec, mesh: tuple[int, ...]
) -> tuple[RankLayout, ...]:
    ranks = rank_layouts(_cast(unquantized(tensors), spec), spec.rules, mesh)
    ranks = quantized(ranks, tensors, spec.quantize_rules)
    with spec.fields.get("layout", spec.location).locating_errors():
        check_aligned(ranks)
    return ranks


def _cast(tensors: Mapping[str, Holding], spec: SetSpec) -> dict[str, Holding]:
    """Returns each tensor as one whole box, in the dtype that this set will hold."""
    cast_to = {name: rule.dtype for name, rule in choose_rules(tensors, spec.dtype_rules).items()}

    @cache
    def whole(holding: Holding, dtype: DType | None) -> Holding:
        return replace(holding, dtype=dtype or holding.dtype, boxes=(Box.whole(holding.shape),))

    return {name: whole(holding, cast_to.get(name)) for name, holding in tensors.items()}
