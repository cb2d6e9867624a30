"""Reads a pickle as plain data. Nothing that it names is imported or called.

Each class or function that the pickle names becomes a subclass of `Record` with that name, and
each object that it would build becomes an instance, which only remembers its arguments and state.
"""

import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Self

from tensorway.core.errors import InputError, TensorwayError


class Record:
    name = ""
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> Self:
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """Drops the items of a subclass of dict, which only a trainer's own extra data has."""

    def append(self, value: Any) -> None:
        """Drops the items of a subclass of list."""


def read_pickle(content: bytes) -> Any:
    return _Unpickler(io.BytesIO(content)).load()


@contextmanager
def refusing_damage(label: str) -> Iterator[None]:
    """A damaged pickle can raise almost any error, as it is read or as its records are used."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{label}: {error}") from None
    except TensorwayError:
        raise
    except Exception as error:
        raise InputError(f"{label} is corrupt: {type(error).__name__}: {error}"[:500]) from None


def integers(values: Any) -> tuple[int, ...]:
    """Returns the sizes or offsets in a tuple or a recorded `torch.Size`."""
    numbers = tuple(values.arguments[0] if isinstance(values, Record) else values)
    if not all(type(number) is int and 0 <= number < 1 << 62 for number in numbers):
        raise ValueError("a size or an offset is not a whole number")
    return numbers


# This is the implementation in Python. With the one in C, a single damaged byte can make the table
# of objects take many gigabytes.
class _Unpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> type[Record]:
        return _record_class(f"{module}.{name}")

    def persistent_load(self, identity: Any) -> Any:
        return identity


@lru_cache(maxsize=256)
def _record_class(name: str) -> type[Record]:
    return type("Record", (Record,), {"name": name})
