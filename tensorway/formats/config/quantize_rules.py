"""Reads a destination's `quantize` rules, and applies them to its ranks' layouts.

`job` calls it to read them, and `job_sets` to lay out a destination.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tensorway.core.errors import InputError, listed
from tensorway.core.tensors.dtypes import CASTABLE, DType
from tensorway.core.tensors.layout import Holding, RankLayout
from tensorway.core.tensors.quantized import Format, scales_name
from tensorway.core.tensors.quantizing.views import view_of
from tensorway.formats.config.dtype_rules import by_glob
from tensorway.formats.config.layout_rules import matching_tensors
from tensorway.formats.config.value import YamlValue


@dataclass(frozen=True)
class QuantizeRule:
    glob: str
    format: Format | None  # None stands for `keep`.
    location: YamlValue


def read_rules(value: YamlValue) -> tuple[QuantizeRule, ...]:
    words = by_glob(value, "fp8-block")
    return tuple(QuantizeRule(glob, each.parsed(_format), each) for glob, each in words.items())


def unquantized(tensors: Mapping[str, Holding]) -> dict[str, Holding]:
    """Returns each quantised tensor as one of floats, which is how a layout's rules see it."""
    return {
        name: replace(x, dtype=DType.bfloat16, format=None) if x.format else x
        for name, x in tensors.items()
        if not x.is_scales
    }


def quantized(
    ranks: tuple[RankLayout, ...], source: Mapping[str, Holding], rules: Sequence[QuantizeRule]
) -> tuple[RankLayout, ...]:
    """Applies the rules to a set's ranks. What the `source` holds quantised stays as it is."""
    wanted = {name: replace(x, boxes=()) for name, x in source.items() if x.format}
    for name, format in _choose(source, rules).items():
        codes = wanted[name] = replace(source[name], dtype=format.codes, boxes=(), format=format)
        shape = format.scales_shape(codes.shape)
        wanted[scales_name(name)] = Holding(format.scales[0], shape, (), (), format, True)
    if not wanted:
        return ranks
    recipe = RankLayout.of(wanted)
    return tuple(view_of(rank, recipe) for rank in ranks)


def check_aligned(ranks: tuple[RankLayout, ...]) -> None:
    """The ranks share a catalog, and each holds one shard of each tensor."""
    catalog = ranks[0].catalog
    for number, name in dict(zip(catalog.holding_of.tolist(), catalog.names, strict=True)).items():
        for codes in (rank.holdings[number] for rank in ranks):
            if codes.format and not codes.is_scales:
                try:
                    codes.format.check_aligned(codes.shape, codes.boxes[0])
                except InputError as error:
                    raise InputError(f"tensor {name!r}: {error}") from None


def _format(text: str) -> Format | None:
    return None if text.lower() == "keep" else Format.named(text.lower())


def _choose(tensors: Mapping[str, Holding], rules: Sequence[QuantizeRule]) -> dict[str, Format]:
    """A rule applies to the floating-point matrices that it matches, and so not to biases."""
    names = [name for name, x in tensors.items() if not x.is_scales]
    chosen: dict[str, Format | None] = {}
    for rule in rules:
        matched = matching_tensors(rule.glob, rule.location, names)
        matrices = [
            n for n in matched if len(tensors[n].shape) == 2 and tensors[n].dtype in CASTABLE
        ]
        if rule.format and not matrices:
            raise rule.location.error(
                f"{rule.format} is for floating-point matrices, and the glob matches only "
                f"{listed(matched)}"
            )
        chosen = dict.fromkeys(matrices, rule.format) | chosen
    return {name: format for name, format in chosen.items() if format}
