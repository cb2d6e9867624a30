"""Applies a destination's `dtype` rules to its tensors, and finds rounding that was not meant.

`job_sets` calls it to lay out a destination, and `submit` and `plan` show its warnings.
"""

import glob
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile
from math import prod

from tensorway.core.errors import listed
from tensorway.core.tensors.dtypes import CASTABLE, DType, is_lossless
from tensorway.core.tensors.layout import Holding
from tensorway.formats.config.layout_rules import matching_tensors
from tensorway.formats.config.value import YamlValue

# A plain `dtype: bfloat16` is one rule with this glob.
EVERY_TENSOR = "*"
_GLOBS_SHOWN = 12
# Quantised weights are stored in fp8, or packed into these integers.
_QUANTISED = {DType.int8, DType.uint8, DType.int16, DType.int32, DType.uint32} | {
    dtype for dtype in DType if dtype.name.startswith("float8")
}


@dataclass(frozen=True)
class DTypeRule:
    glob: str
    dtype: DType | None  # None stands for `keep`.
    location: YamlValue


def by_glob(value: YamlValue, example: str) -> dict[str, YamlValue]:
    """Reads `dtype` or `quantize`, which is one word for every tensor, or a mapping of globs."""
    if value.is_list:
        raise value.error(
            f'write {example}, or a mapping like {{"*.weight": {example}}}, not a list'
        )
    words = value.mapping() if value.is_mapping else {EVERY_TENSOR: value}
    if late := [*dropwhile(EVERY_TENSOR.__ne__, words)][1:]:
        raise words[late[0]].error('the first glob that matches wins, so put this before "*"')
    return words


def choose_rules(
    tensors: Mapping[str, Holding], rules: Sequence[DTypeRule]
) -> dict[str, DTypeRule]:
    """Returns the first rule that matches each tensor that can be cast, if any rule does."""
    names = list(tensors)
    chosen: dict[str, DTypeRule] = {}
    for rule in rules:
        matched = matching_tensors(rule.glob, rule.location, names)
        castable = [name for name in matched if tensors[name].dtype in CASTABLE]
        if rule.dtype and not castable and rule.glob != EVERY_TENSOR:
            dtypes = listed(sorted({tensors[name].dtype.name for name in matched}))
            raise rule.location.error(f"the glob matches only {dtypes}, which cannot be cast")
        chosen = dict.fromkeys(castable, rule) | chosen
    return chosen


def model_dtype(tensors: Mapping[str, Holding], rules: Sequence[DTypeRule]) -> DType | None:
    """Returns the dtype to which most of the model is cast, or None if most of it is kept."""
    chosen = choose_rules(tensors, rules)
    elements: Counter[DType | None] = Counter()
    for name in _ordinary(tensors):
        elements[chosen[name].dtype if name in chosen else None] += prod(tensors[name].shape)
    return max(elements, key=elements.__getitem__, default=None)


def rounding_warning(tensors: Mapping[str, Holding], rules: Sequence[DTypeRule]) -> str | None:
    """Names the tensors that the rule for every tensor rounds, though they should stay precise.

    They are the scales of quantised weights, and tensors that are wider than most of the model.
    A tensor that has a glob of its own is cast on purpose.
    """
    chosen = choose_rules(tensors, rules)
    blanket = next((rule for rule in rules if rule.glob == EVERY_TENSOR), None)
    if blanket is None or blanket.dtype is None:
        return None
    ordinary = _ordinary(tensors)
    elements: Counter[int] = Counter()
    for name in ordinary:
        elements[tensors[name].dtype.itemsize] += prod(tensors[name].shape)
    usual_width = max(sorted(elements, reverse=True), key=elements.__getitem__, default=0)
    precise = sorted(
        name
        for name, rule in chosen.items()
        if rule is blanket
        and not is_lossless(tensors[name].dtype, blanket.dtype)
        and (name not in ordinary or tensors[name].dtype.itemsize > usual_width)
    )
    if not precise:
        return None
    globs = _globs_for(precise, chosen.keys() - precise)
    entries = [f"{json.dumps(each, ensure_ascii=False)}: keep" for each in globs[:_GLOBS_SHOWN]]
    entries += ["..."] * (len(globs) > _GLOBS_SHOWN)
    entries += [f"{json.dumps(rule.glob)}: {rule.dtype or 'keep'}" for rule in rules]
    return blanket.location.locate(
        f"{blanket.dtype} rounds {listed(precise, 4)}, which the source holds as scales of "
        f"quantised weights, or more precisely than the rest of the model. To keep them, write "
        f"dtype: {{{', '.join(entries)}}}. To round them with no warning, write {blanket.dtype} "
        "in place of keep"
    )


def _ordinary(tensors: Mapping[str, Holding]) -> set[str]:
    """Returns the tensors that can be cast, except those that help to decode quantised weights.

    Such a tensor has "_scale" in its name, or lies in the same module as a quantised weight, as
    `proj.weight_scale_inv`, `proj.scales` and `proj.weight.absmax` do beside `proj.weight`.
    """
    quantised = {
        name
        for name, tensor in tensors.items()
        # Some models store their attention mask as integers, under the name `bias`.
        if tensor.dtype in _QUANTISED and len(tensor.shape) > 1 and not name.endswith("bias")
    }
    modules = quantised | {name.rpartition(".")[0] for name in quantised if "." in name}

    def is_scale(name: str) -> bool:
        module, _, last = name.rpartition(".")
        return bool(quantised) and ("_scale" in last or (module in modules and "bias" not in last))

    return {name for name, x in tensors.items() if x.dtype in CASTABLE and not is_scale(name)}


def _globs_for(names: Iterable[str], others: Iterable[str]) -> list[str]:
    """Returns short globs, such as `*.gate.weight`, that match `names` and none of `others`."""
    taken = {ending for other in others for ending in _endings(other)}
    globs: dict[str, None] = {}
    for name in names:
        ending = next((each for each in _endings(name) if each not in taken), None)
        globs[f"*{glob.escape(ending)}" if ending else name] = None
    return list(globs)


def _endings(name: str) -> list[str]:
    """For `a.b.c`, returns `.c` and `.b.c`."""
    return [name[at:] for at in reversed(range(len(name))) if name[at] == "."]
