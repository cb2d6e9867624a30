"""Reads the environment variables that turn an instrument on or off."""

import os

from tensorway.core.errors import InputError

_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")


def is_on(variable: str, default: bool = False) -> bool:
    """Raises InputError for a misspelt value, so call it only while a daemon starts."""
    value = _value(variable)
    if value and value not in _ON + _OFF:
        raise InputError(f"{variable} is {os.environ[variable]!r}: write 1 or 0")
    return value in _ON if value else default


def is_off(variable: str) -> bool:
    """For an instrument that is on by default. It never raises: a misspelt value counts as on."""
    return _value(variable) in _OFF


def _value(variable: str) -> str:
    return os.environ.get(variable, "").strip().lower()
