"""Typed access to the values of a YAML file, with errors that name the file, line and key.

`read_yaml` returns the root value, and the readers of cluster and job files work down from it.
"""

import difflib
import re
import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from tensorway.core.errors import InputError, listed

T = TypeVar("T")

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[+-]?[0-9][0-9_]{0,23}")


class YamlItem(NamedTuple):
    """A parsed scalar, list or mapping, with its line. A scalar is still text."""

    content: "str | list[YamlItem] | dict[str, YamlItem]"
    line: int
    null: bool = False


@dataclass(frozen=True)
class YamlValue:
    """An item with its file and its path of keys, such as `nodes.trainer.devices[0]`."""

    item: YamlItem
    file: str
    key: str = ""

    @property
    def is_null(self) -> bool:
        return self.item.null

    @property
    def is_list(self) -> bool:
        return isinstance(self.item.content, list)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.item.content, dict)

    def locate(self, message: str) -> str:
        """Puts this value's file, line and key before the message."""
        key = f" {self.key}:" if self.key else ""
        return f"{self.file}:{self.item.line}:{key} {message}"

    def error(self, message: str) -> InputError:
        return InputError(self.locate(message))

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Adds this value's file, line and key to any InputError that the block raises."""
        try:
            yield
        except InputError as error:
            raise self.error(str(error)) from None

    def text(self) -> str:
        content = self.item.content
        if not isinstance(content, str) or not content.strip():
            raise self._expected("text")
        if "\0" in content:
            raise self.error("text cannot hold a NUL character")
        return content.strip(string.whitespace)

    def parsed(self, parse: Callable[[str], T]) -> T:
        text = self.text()
        with self.locating_errors():
            return parse(text)

    def integer(self, least: int | None = None) -> int:
        content = self.item.content
        if not (isinstance(content, str) and _INTEGER.fullmatch(content.strip())):
            raise self._expected("a whole number")
        number = int(content.replace("_", ""))
        if least is not None and number < least:
            raise self.error(f"must be at least {least}, not {number}")
        return number

    def flag(self) -> bool:
        content = self.item.content
        if not isinstance(content, str) or content.lower() not in _TRUTH:
            raise self._expected("true or false")
        return _TRUTH[content.lower()]

    def entries(self) -> list["YamlValue"]:
        """Returns a list's entries. A single value without brackets counts as a list of one."""
        if not isinstance(self.item.content, list):
            return [] if self.is_null else [self]
        return [
            YamlValue(item, self.file, f"{self.key}[{number}]")
            for number, item in enumerate(self.item.content)
        ]

    def mapping(self) -> dict[str, "YamlValue"]:
        if self.is_null:
            return {}
        if not isinstance(self.item.content, dict):
            raise self._expected("a mapping of `key: value`")
        return {
            key: YamlValue(item, self.file, ".".join(filter(None, (self.key, _shown(key)))))
            for key, item in self.item.content.items()
        }

    def fields(self, *known: str, required: Sequence[str] = ()) -> dict[str, "YamlValue"]:
        """Returns a mapping's values, and refuses keys that are neither `known` nor `required`.

        A key with no value counts as absent.
        """
        keys = (*required, *known)
        found = self.mapping()
        for key, value in found.items():
            if key not in keys:
                at_key = YamlValue(value.item, self.file, self.key)
                raise at_key.error(f"unknown key {key[:80]!r}: {suggestion(key, keys, 'keys')}")
        present = {key: value for key, value in found.items() if not value.is_null}
        for key in required:
            if key not in present:
                raise self.error(f"{key!r} is missing")
        return present

    def _expected(self, what: str) -> InputError:
        content = self.item.content
        if isinstance(content, str):
            found = repr(content[:80]) if content else "nothing"
        else:
            found = "a list" if self.is_list else f"a mapping with the keys {listed(content, 3)}"
        return self.error(f"expected {what}, not {found}")


def suggestion(word: str, known: Iterable[str], what: str) -> str:
    """Returns the end of an error message: the closest known word, or else a list of them all."""
    choices = list(known)
    close = difflib.get_close_matches(word[:200].lower(), choices, 1)
    return f"did you mean {close[0]!r}?" if close else f"the {what} are {listed(choices, 12)}"


def _shown(key: str) -> str:
    return key if re.fullmatch(r"[\w-]{1,80}", key) else repr(key[:80])
