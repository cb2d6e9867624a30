"""Imports optional libraries, with an error that says how to install a missing one."""

import importlib
from typing import Any

from tensorway.core.errors import InputError


def import_extra(module: str, extra: str, user: str) -> Any:
    """Import `module`, which comes with `tensorway[extra]`. `user` names what needs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            # The module is installed, but something that it imports is missing.
            raise
        raise InputError(f"{user} needs the extra: pip install 'tensorway[{extra}]'") from None
