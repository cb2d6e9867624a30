"""Says in NumPy which values a set holds after a write, and after a direct copy from another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import ml_dtypes  # noqa: F401 - it teaches NumPy the name "bfloat16"
import numpy as np

from rigs.quantized import quantize

# Every tensor is square, so dimensions can be paired by name or by position.
NAMES = ("embed", "gate", "head", "router", "up")
TIE = {"embed": "head", "head": "embed"}
SCALES = "router's scales"  # where values have them, if the router is quantised

Values = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Spec:
    """How a set is attached."""

    nodes: str = "a"  # one letter for each rank
    split: int | None = None  # the dimension that the ranks share out
    staged: bool = False
    lacks: str | None = None
    dtype: str = "float32"
    router_dtype: str = "float32"
    router_format: str | None = None
    dims: tuple[str, str] | None = None
    tied: bool = False  # `head` is `embed`
    overlapped: bool = False  # the first half of `gate` is the second half of `up`
    snapshots: int = 0
    snapshot_dtype: str | None = None
    deltas: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in NAMES if name != self.lacks)

    def allocate(self, shape: tuple[int, ...], make: Callable = np.zeros) -> Values:
        arrays = {n: make(shape, self.router_dtype if n == "router" else self.dtype) for n in NAMES}
        if self.tied:
            arrays["head"] = arrays["embed"]
        if self.overlapped:
            rows, columns = shape
            both = make((rows * 3 // 2, columns), self.dtype)
            arrays["up"], arrays["gate"] = both[:rows], both[rows // 2 :]
        if self.router_format and "router" in self.names:
            parts = quantize(np.zeros(shape), self.router_format)
            arrays["router"], arrays[SCALES] = (make(part.shape, part.dtype) for part in parts)
        return {name: array for name, array in arrays.items() if name != self.lacks}

    def store(self, *layers: Values) -> Values:
        """Returns what this set's memory shows after each of `layers` is assigned to it in turn."""
        memory = self.allocate(layers[0]["embed"].shape)
        for values in layers:
            for name in memory.keys() & values.keys():
                memory[name][...] = values[name]
        return memory


@dataclass(frozen=True, eq=False)
class Contents:
    """One state of a set's memory."""

    spec: Spec
    values: Values
    version: int | None = None
    fresh: frozenset[str] = frozenset()  # the tensors that the last write or transfer filled
    current: frozenset[str] = frozenset()  # those, and any that had this version already
    equals: "Contents | None" = None  # the source, if `fresh` is plainly the same as it is there


def draw_values(seed: int, size: int, agreeing: bool) -> Values:
    """If `agreeing`, the values also fit a set that ties and overlaps its tensors."""
    random = np.random.default_rng(seed)
    values = {name: random.standard_normal((size, size), np.float32) for name in NAMES}
    return Spec(tied=agreeing, overlapped=agreeing).store(values)


def as_served(written: Contents) -> Contents:
    """Returns what other sets get from a write, which snapshots may have narrowed."""
    if (narrow := written.spec.snapshot_dtype) is None:
        return written
    values = {n: v.astype(narrow) if v.itemsize > 2 else v for n, v in written.values.items()}
    return replace(written, values=values)


def deliver(
    source: Contents, before: Contents, names: tuple[str, ...], after: str | None = None
) -> Contents | None:
    """Returns what a direct copy of `names` leaves, or None if that copy has to fail."""
    spec, wanted = before.spec, {}
    transposed = source.spec.dims and spec.dims and source.spec.dims != spec.dims
    for name in names:
        given = TIE.get(name) if spec.tied and name not in source.values else name
        if given not in source.current:
            return None
        value = source.values[given].T if transposed else source.values[given]
        if name == "router" and source.spec.router_format:
            if transposed or spec.router_format != source.spec.router_format:
                return None
            wanted[name], wanted[SCALES] = value, source.values[SCALES]
        elif name == "router" and spec.router_format:
            wanted[name], wanted[SCALES] = quantize(value, spec.router_format)
        else:
            wanted[name] = value.astype(before.values[name].dtype)
    memory = spec.store(before.values, wanted)
    if not all(np.array_equal(memory[name], wanted[name]) for name in names):
        return None  # two names share memory, and the source gives them different values
    if after == "changes":
        memory[names[0]][...] += 1
    current = {*names, *(TIE[name] for name in names if spec.tied and name in TIE)}
    if before.version == source.version:
        current |= before.current
    plain = (
        not (after or spec.tied or spec.overlapped)
        and spec.dims == source.spec.dims
        and all(memory[name].dtype == source.values[name].dtype for name in names)
    )
    equals = source if plain else None
    return Contents(spec, memory, source.version, frozenset(names), frozenset(current), equals)
