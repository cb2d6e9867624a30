"""Checks the arguments that pulls and copies have in common, and builds the `Copy` message."""

from collections.abc import Iterable
from typing import Any

from tensorway.client.selection import encode_more_parts, encode_selection
from tensorway.core.arguments import whole_number
from tensorway.core.errors import InputError
from tensorway.core.plans.problem import Hints
from tensorway.protos.convert.values import encode_hints
from tensorway.protos.requests_pb2 import Copy


def build_copy(
    source: Any,
    destinations: Iterable[Any],
    version: int | None = None,
    min_version: int | None = None,
    verify: bool = False,
    hints: Hints | None = None,
) -> Copy:
    if version is not None and min_version is not None:
        raise InputError("give version or min_version, not both")
    try:
        encoded_hints = None if hints is None else encode_hints(hints)
    except (AttributeError, TypeError, ValueError):
        raise InputError(f"{hints!r} are not valid Hints") from None
    if hints is not None and 0 in (hints.max_paths, hints.chunk_size):
        # The message uses 0 for "not given", so a real 0 would be ignored silently.
        raise InputError(f"max_paths and chunk_size cannot be 0: {hints!r}")
    destinations = list(destinations)
    return Copy(
        source=encode_selection(source),
        destinations=map(encode_selection, destinations),
        more_parts=encode_more_parts(source, destinations),
        version=None if version is None else whole_number(version, "version"),
        min_version=None if min_version is None else whole_number(min_version, "min_version"),
        verify=bool(verify),
        hints=encoded_hints,
    )
