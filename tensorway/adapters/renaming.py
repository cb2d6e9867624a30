"""Gives tensors the names that the other side knows them by."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from tensorway.client.memory.collect import named_tensors
from tensorway.core.errors import InputError, listed

Rules = Mapping[str, str | None] | Callable[[str], str | None]


def rename(tensors: Any, rules: Rules) -> Any:
    """Return `tensors` under new names, ready for `Client.attach`.

    `rules` maps regular expressions to replacements, which are applied in order. It may instead be
    a function from the old name to the new. A replacement or result of None leaves the tensor out,
    and a regular expression that matches no name is an error.

    For a mapping, the result is a mapping. For a module or a function it is a function, so that the
    set still notices when tensors are replaced.
    """
    named = named_tensors(tensors)
    if not callable(rules):
        rules = _compile(rules, list(named))
    new_name = cache(rules)
    renamed = _apply(named, new_name)
    if isinstance(tensors, Mapping) and not callable(tensors):
        return renamed
    return lambda: _apply(named_tensors(tensors), new_name)


def _compile(rules: Mapping[str, str | None], names: list[str]) -> Callable[[str], str | None]:
    if not isinstance(rules, Mapping):
        raise InputError(f"rules must be a mapping or a function, not {type(rules).__name__}")
    steps, unused = list(rules.items()), dict.fromkeys(rules)

    def new_name(name: str) -> str | None:
        for pattern, replacement in steps:
            try:
                name, count = re.subn(pattern, replacement or "", name)
            except (re.error, TypeError, IndexError) as error:
                raise InputError(
                    f"cannot apply the rule {pattern!r}: {replacement!r}: {error}"
                ) from None
            if count:
                unused.pop(pattern, None)
                if replacement is None:
                    return None
        return name

    for name in names:
        new_name(name)
    if unused:
        raise InputError(f"no name matches {listed(unused)}; the names are {listed(names)}")
    return new_name


def _apply(tensors: Mapping[str, Any], new_name: Callable[[str], str | None]) -> dict[str, Any]:
    old_names: dict[str, str] = {}
    for old in tensors:
        if (new := new_name(old)) is not None and old_names.setdefault(new, old) != old:
            raise InputError(f"{old_names[new]!r} and {old!r} would both be called {new!r}")
    return {new: tensors[old] for new, old in old_names.items()}
