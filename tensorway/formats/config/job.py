"""Reads the job file, which gives a source, its destinations, and hints for the planner.

`submit` and `plan` call `load_job`. It checks all that can be checked without a cluster or a
checkpoint, and `job_sets` checks the rest.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from math import prod

from tensorway.core.cluster.topology import Device, DeviceId
from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_RANKS, check_limit
from tensorway.core.plans.problem import Hints
from tensorway.core.tensors.dtypes import CASTABLE, DType
from tensorway.core.tensors.layout import Holding
from tensorway.core.units import parse_size
from tensorway.formats.checkpoints.safetensors import DTYPES, check_tensor
from tensorway.formats.config.dtype_rules import DTypeRule, by_glob
from tensorway.formats.config.layout_rules import LayoutRule, MeshPlacement
from tensorway.formats.config.quantize_rules import QuantizeRule, read_rules
from tensorway.formats.config.value import YamlValue
from tensorway.formats.config.yaml_file import read_yaml

_SOURCE_KEYS = ("devices", "layout", "load", "tensors", "save", "keep")
_DESTINATION_KEYS = (
    *("devices", "nodes", "layout", "dtype", "quantize"),
    *("save", "save_model", "config_from", "keep"),
)
_DTYPE_SPELLINGS = {code.lower(): dtype for code, dtype in DTYPES.items()} | {
    "fp16": DType.float16,
    "half": DType.float16,
    "fp32": DType.float32,
    "fp64": DType.float64,
}


@dataclass(frozen=True, eq=False)
class SetSpec:
    """A source or a destination, as the job file describes it.

    If `nodes` holds globs, it stands for one set on each node that matches, and its `devices` have
    an empty node name. `location` is its whole YAML mapping and `fields` are that mapping's values.
    They are kept so that later errors can name the right line.
    """

    name: str
    location: YamlValue
    fields: Mapping[str, YamlValue]
    devices: tuple[DeviceId, ...] = ()
    mesh: tuple[int, ...] = ()
    nodes: tuple[str, ...] = ()
    rules: tuple[LayoutRule, ...] = ()
    tensors: Mapping[str, Holding] = field(default_factory=dict)
    dtype_rules: tuple[DTypeRule, ...] = ()
    quantize_rules: tuple[QuantizeRule, ...] = ()
    load: str = ""
    save: str = ""
    save_model: str = ""
    config_from: str = ""
    keep: bool = False

    @property
    def is_attached(self) -> bool:
        """Whether the file gives only a name, which refers to a set that is already attached."""
        return not (self.devices or self.nodes)


@dataclass(frozen=True)
class Job:
    source: SetSpec
    destinations: tuple[SetSpec, ...]
    hints: Hints

    @property
    def named_nodes(self) -> set[str]:
        devices = (x for spec in (self.source, *self.destinations) for x in spec.devices)
        return {*(device.node for device in devices if device.node), *self.hints.force_relays}

    @property
    def node_globs(self) -> set[str]:
        return {glob for spec in self.destinations for glob in spec.nodes}


def matches(node: str, glob: str) -> bool:
    return node == glob or fnmatchcase(node, glob)


def load_job(path: str | os.PathLike[str]) -> Job:
    fields = read_yaml(path).fields("hints", required=["source", "destinations"])
    source = _set_spec(fields["source"], _SOURCE_KEYS)
    if not source.is_attached and bool(source.load) == bool(source.tensors):
        raise source.location.error("a source with devices needs either 'load' or 'tensors'")
    destinations = [
        _set_spec(entry, _DESTINATION_KEYS) for entry in fields["destinations"].entries()
    ]
    if not destinations:
        raise fields["destinations"].error("a job needs at least one destination")
    for spec in destinations:
        if spec.config_from and not spec.save_model:
            raise spec.fields["config_from"].error("it goes with 'save_model', which is missing")
        if spec.save_model and not (spec.config_from or source.load):
            raise spec.fields["save_model"].error(
                "the source loads no model: say with 'config_from' where its config.json is"
            )
    hints = _hints(fields["hints"]) if "hints" in fields else Hints()
    return Job(source, tuple(destinations), hints)


def _set_spec(value: YamlValue, keys: tuple[str, ...]) -> SetSpec:
    fields = value.fields(*keys, required=["name"])
    name = fields["name"].text()
    if min(name) < " " or len(name) > 200:
        raise fields["name"].error("a name is one line of at most 200 characters")
    if len(fields) == 1:
        return SetSpec(name, value, fields)
    nodes = _texts(fields.get("nodes"))
    if not nodes and "devices" not in fields:
        raise value.error(
            "'devices' is missing; only a set that is already attached has just a name"
        )
    devices: tuple[DeviceId, ...] = ()
    mesh: tuple[int, ...] = ()
    if "devices" in fields:
        devices, mesh = _mesh(fields["devices"], bool(nodes))
    return SetSpec(
        name,
        value,
        fields,
        devices,
        mesh,
        nodes,
        rules=_rules(fields["layout"], len(mesh) or 1) if "layout" in fields else (),
        tensors=_tensors(fields["tensors"]) if "tensors" in fields else {},
        dtype_rules=_dtype_rules(fields["dtype"]) if "dtype" in fields else (),
        quantize_rules=read_rules(fields["quantize"]) if "quantize" in fields else (),
        load=_path(fields.get("load")),
        save=_path(fields.get("save")),
        save_model=_path(fields.get("save_model")),
        config_from=_path(fields.get("config_from")),
        keep="keep" in fields and fields["keep"].flag(),
    )


def _mesh(value: YamlValue, per_node: bool) -> tuple[tuple[DeviceId, ...], tuple[int, ...]]:
    """Reads nested lists of devices. Returns them in row-major order, with the mesh's shape."""
    level = [value]
    mesh: list[int] = []
    while not mesh or level[0].is_list:
        rows = [row.entries() for row in level]
        if not rows[0]:
            raise value.error("a list of devices cannot be empty")
        if mesh and any(not row.is_list or len(row.entries()) != len(rows[0]) for row in level):
            raise value.error("every row of a mesh must be a list of the same length")
        mesh.append(len(rows[0]))
        level = [entry for row in rows for entry in row]
    with value.locating_errors():
        check_limit("MAX_RANKS", MAX_RANKS, prod(mesh), "devices")
    devices = tuple(entry.parsed(lambda text: _device(text, per_node)) for entry in level)
    return devices, tuple(mesh)


def _device(text: str, per_node: bool) -> DeviceId:
    node, _, name = text.rpartition("/")
    if per_node and node:
        raise InputError(f"with 'nodes', name the device alone, as in {name!r}")
    if not per_node and not node:
        raise InputError(f"{text!r} is not a device's full name: write NODE/cpu:N or NODE/cuda:N")
    return DeviceId(node, Device(name).name)


def _rules(value: YamlValue, axes: int) -> tuple[LayoutRule, ...]:
    return tuple(LayoutRule(glob, _placement(x, axes), x) for glob, x in value.mapping().items())


def _placement(value: YamlValue, axes: int) -> MeshPlacement:
    placement = tuple(map(_dimension, value.entries()))
    if placement == (None,) and not value.is_list:
        return (None,) * axes
    if len(placement) != axes:
        example = "0 or replicate" if axes == 1 else f"[{'replicate, ' * (axes - 1)}0]"
        raise value.error(f"a placement has one entry per mesh axis, here {axes}, as in {example}")
    return placement


def _dimension(value: YamlValue) -> int | None:
    text = value.text()
    if text.lower() in ("replicate", "replicated"):
        return None
    if not text.lstrip("+-").isdigit():
        raise value.error(f"unknown placement {text!r}: write a dimension's number, or replicate")
    return value.integer()


def _tensors(value: YamlValue) -> dict[str, Holding]:
    tensors = {}
    for name, details in value.mapping().items():
        fields = details.fields(required=["shape", "dtype"])
        shape = tuple(extent.integer(least=0) for extent in fields["shape"].entries())
        dtype = fields["dtype"].parsed(_dtype)
        with details.locating_errors():
            check_tensor(name, dtype, shape)
        tensors[name] = Holding(dtype, shape, ())
    return tensors


def _dtype(text: str) -> DType:
    return _DTYPE_SPELLINGS.get(text.lower()) or DType.named(text.lower())


def _dtype_rules(value: YamlValue) -> tuple[DTypeRule, ...]:
    words = by_glob(value, "bfloat16")
    return tuple(DTypeRule(glob, _cast_dtype(each), each) for glob, each in words.items())


def _cast_dtype(value: YamlValue) -> DType | None:
    if value.text().lower() == "keep":
        return None
    if re.search(r"(fp|float|int)8", value.text().lower()):
        raise value.error(f"cannot cast to {value.text()}: for fp8 or int8, use the key 'quantize'")
    dtype = value.parsed(_dtype)
    if dtype not in CASTABLE:
        raise value.error(
            f"cannot cast to {dtype}, only to {', '.join(map(str, sorted(CASTABLE)))}"
        )
    return dtype


def _path(value: YamlValue | None) -> str:
    return "" if value is None else value.text()


def _texts(value: YamlValue | None) -> tuple[str, ...]:
    return () if value is None else tuple(entry.text() for entry in value.entries())


def _hints(value: YamlValue) -> Hints:
    fields = value.fields(
        "force_relays", "forbid_relays", "max_paths", "chunk_size", "only_networks"
    )
    return Hints(
        force_relays=_texts(fields.get("force_relays")),
        forbid_relays=_texts(fields.get("forbid_relays")),
        max_paths=min(fields["max_paths"].integer(1), 1 << 30) if "max_paths" in fields else None,
        chunk_size=fields["chunk_size"].parsed(chunk_size) if "chunk_size" in fields else None,
        only_networks=_texts(fields.get("only_networks")),
    )


def chunk_size(text: str) -> int:
    size = parse_size(text)
    if size < 8:
        raise InputError(f"a chunk holds at least 8 bytes, not {size}")
    return size
