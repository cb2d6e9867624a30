"""A job's stanzas made concrete for one topology: which sets, on which devices, holding what."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tensorway.core.cluster.topology import DeviceId, Topology
from tensorway.core.errors import InputError, listed
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import CASTABLE
from tensorway.core.tensors.layout import Holding, RankLayout, SetLayout
from tensorway.formats.boxes import uncovered
from tensorway.formats.config.job import Job, Stanza, matches
from tensorway.formats.config.layout_rules import place

_NODE = "{node}"


@dataclass(frozen=True, eq=False)
class JobSet:
    """`devices` is empty for a set that is already attached."""

    stanza: Stanza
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
    """The source, then each destination."""
    sets: dict[str, JobSet] = {}
    for stanza in (job.source, *job.destinations):
        for made in _fan_out(stanza, topology) if stanza.nodes else [_single(stanza)]:
            if sets.setdefault(made.name, made) is not made:
                raise stanza.fields["name"].error(f"the job has two sets named {made.name!r}")
            with stanza.fields.get("devices", stanza.where).blamed():
                for device in made.devices:
                    topology.device(device)
            if made.save_model and len(made.nodes) > 1:
                raise stanza.fields["save_model"].error(
                    f"a model is saved from one node, and this set is on {listed(made.nodes)}"
                )
    return list(sets.values())


def lay_out(sets: Sequence[JobSet], tensors: Mapping[str, Holding]) -> dict[str, SetLayout]:
    """The layout of each set that the job makes. Replicas share their ranks' layouts."""
    shared: dict[tuple[Stanza, tuple[int, ...]], tuple[RankLayout, ...]] = {}
    layouts = {}
    for made in sets:
        if made.devices:
            key = (made.stanza, made.mesh)
            if key not in shared:
                shared[key] = place(_cast(tensors, made.stanza), made.stanza.rules, made.mesh)
            layouts[made.name] = SetLayout(made.name, shared[key], made.devices)
    return layouts


def check_stored(source: SetLayout, stored: Mapping[str, RankLayout]) -> None:
    """Each node's files must hold all that its ranks will."""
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


def check_saves_apart(sets: Sequence[JobSet], one_disk: bool) -> None:
    """Two sets in one folder would overwrite each other. Equal replicas write equal files."""
    taken: dict[tuple[str, str], tuple[JobSet, str]] = {}
    for made in sets:
        for key, path in (("save", made.save), ("save_model", made.save_model)):
            for node in made.nodes if path else ():
                spot = ("", os.path.realpath(path)) if one_disk else (node, os.path.normpath(path))
                other, its_key = taken.setdefault(spot, (made, key))
                if (other.stanza, other.mesh, its_key) != (made.stanza, made.mesh, key):
                    message = f"{path} is also the {its_key!r} folder of {other.name!r}"
                    raise made.stanza.fields[key].error(message)


def _single(stanza: Stanza) -> JobSet:
    for key in ("name", "save", "save_model"):
        if _NODE in getattr(stanza, key):
            raise stanza.fields[key].error(f"{_NODE} has a meaning only with 'nodes'")
    return JobSet(stanza, stanza.name, stanza.devices, stanza.mesh, stanza.save, stanza.save_model)


def _fan_out(stanza: Stanza, topology: Topology) -> Iterator[JobSet]:
    matched: set[str] = set()
    for glob in stanza.nodes:
        found = {node for node in topology.by_name if matches(node, glob)}
        if not found:
            known = listed(topology.by_name) or "none"
            raise stanza.fields["nodes"].error(f"{glob!r} matches no node: the nodes are {known}")
        matched |= found
    name = stanza.name if _NODE in stanza.name else f"{stanza.name}-{_NODE}"
    for node in map(topology.node, sorted(matched)):
        usual = [device for device in node.devices if device.is_gpu] or node.devices
        devices = tuple(DeviceId(node.name, device.name) for device in stanza.devices or usual)
        if not devices:
            raise stanza.where.error(f"node {node.name!r} lists no devices: give 'devices' here")
        named = (x.replace(_NODE, node.name) for x in (name, stanza.save, stanza.save_model))
        set_name, save, save_model = named
        yield JobSet(stanza, set_name, devices, stanza.mesh or (len(devices),), save, save_model)


def _cast(tensors: Mapping[str, Holding], stanza: Stanza) -> dict[str, Holding]:
    """Whole tensors, in the dtypes that the stanza wants."""
    whole = {}
    for holding in set(tensors.values()):
        dtype = stanza.dtype if stanza.dtype and holding.dtype in CASTABLE else holding.dtype
        whole[holding] = replace(holding, dtype=dtype, boxes=(Box.whole(holding.shape),))
    return {name: whole[holding] for name, holding in tensors.items()}
