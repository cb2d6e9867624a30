"""Environment variables that turn an instrument on or off."""

import os

from tensorway.core.errors import InputError

_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off")


def is_on(variable: str, default: bool = False) -> bool:
    """For start-up, where a misspelt value can still be refused."""
    value = _value(variable)
    if value and value not in _ON + _OFF:
        raise InputError(f"{variable} is {os.environ[variable]!r}: write 1 or 0")
    return value in _ON if value else default


def is_off(variable: str) -> bool:
    """For what is on by default, and is asked where nothing may raise."""
    return _value(variable) in _OFF


def _value(variable: str) -> str:
    return os.environ.get(variable, "").strip().lower()
