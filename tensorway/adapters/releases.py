"""Tells the user when an adapter's library is of a release that the adapter is not tested with."""

import contextlib
import warnings
from collections.abc import Iterator
from importlib import metadata

from tensorway.core.errors import InputError

# `make test-engines` pins a release of each of these series.
TESTED = {"trl": "1.20", "vllm": "0.35"}


@contextlib.contextmanager
def importing(package: str) -> Iterator[None]:
    """Surround the imports of what an adapter needs from `package`.

    Another release than the tested one gets an error if an import fails, and a warning if not.
    """
    tested = f"Tensorway is tested with {package} {TESTED[package]}.x"
    try:
        installed = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise InputError(f"{package} is not installed. {tested}") from None
    if installed.startswith(f"{TESTED[package]}."):
        yield
        return
    try:
        yield
    except ImportError as error:
        raise InputError(f"{tested}, and cannot work with {installed}: {error}") from error
    warnings.warn(f"{tested}, and {installed} is installed", stacklevel=3)
