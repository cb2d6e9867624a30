"""Libraries that come with an extra."""

import importlib
from typing import Any

from tensorway.core.errors import InputError


def import_extra(module: str, extra: str, user: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # it is installed, and broken
        raise InputError(f"{user} needs the extra: pip install 'tensorway[{extra}]'") from None
