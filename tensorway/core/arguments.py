"""Converts the public API's arguments to plain values, or raises an `InputError`.

In each function, `what` names the argument in the error's message.
"""

import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any

from tensorway.core.errors import InputError


def whole_number(value: Any, what: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InputError(f"{what} must be a whole number, not {value!r}") from None
    if not -(2**63) <= number < 2**63:
        raise InputError(f"{what} is out of range: {number}")
    return number


def system_text(value: Any, what: str) -> str:
    """Return a path or other text as a string, if the operating system can accept it."""
    try:
        if b"\0" not in os.fsencode(value):
            return os.fsdecode(value)
    except (TypeError, UnicodeError):
        pass
    raise InputError(f"{what} must be text or a path, not {value!r:.80}")


def as_list(values: Any, what: str) -> list[Any]:
    if isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping):
        try:
            return list(values)
        except TypeError:  # an array with no dimensions
            pass
    raise InputError(f"{what} must be a list, not {values!r:.80}")


def as_mapping(values: Any, what: str) -> Mapping[Any, Any]:
    """Return `values` if it is a mapping, and an empty mapping if it is None."""
    if values is not None and not isinstance(values, Mapping):
        raise InputError(f"{what} must be a mapping, not {type(values).__name__}")
    return values or {}
