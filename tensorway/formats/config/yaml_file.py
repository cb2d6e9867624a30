"""Reads a user's YAML file, within limits on its size and depth. No other module parses YAML.

Scalars stay text until a `YamlValue` is asked for a type, so a name such as `no` or `1.10` is not
turned into a boolean or a number.
"""

import codecs
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

import yaml

from tensorway.core.arguments import system_text
from tensorway.core.errors import InputError
from tensorway.core.limits import check_limit
from tensorway.formats.config.value import YamlItem, YamlValue

MAX_YAML_BYTES = 8 << 20
MAX_YAML_DEPTH = 32
# Values are counted as if every alias were expanded.
MAX_YAML_VALUES = 1_000_000

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_INDENT = re.compile(r"^[ \t]+(?=[^\s#])", re.MULTILINE)
_QUOTE_GLOBS = 'a glob that starts with * needs quotes, as in "*.weight"'


def read_yaml(path: str | os.PathLike[str]) -> YamlValue:
    file = system_text(path, "a file's name")
    try:
        with open(file, "rb") as stream:
            raw = stream.read(MAX_YAML_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    check_limit("MAX_YAML_BYTES", MAX_YAML_BYTES, len(raw), f"{file}: bytes")
    text = _indent_with_spaces(_decode(raw, file), file)
    try:
        root = _ItemBuilder(text, file).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        reason = _QUOTE_GLOBS if "alias" in (error.context or "") else error.problem
        raise InputError(f"{file}:{line}: not valid YAML: {reason}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{file}: not valid YAML: {str(error).splitlines()[0]}") from None
    return YamlValue(root, file)


def _decode(raw: bytes, file: str) -> str:
    encoding = "utf-8-sig"
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in raw[:2]:
        encoding = "utf-16-le" if raw[0] else "utf-16-be"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{file}:{line}: this is not UTF-8 text: save it as UTF-8") from None
    # Text pasted from a web page may have no-break spaces and a Markdown code fence.
    text = re.sub("\r\n?", "\n", text)
    text = re.sub(r"(?m)^[ \t\xa0]+", lambda indent: indent[0].replace("\xa0", " "), text)
    return re.sub(r"(?m)^```(ya?ml)?[ \xa0]*$", "", text)


def _indent_with_spaces(text: str, file: str) -> str:
    """Replaces indenting tabs, which YAML forbids, with spaces.

    A file that has any must start every indented line with one, or its nesting would be ambiguous.
    """
    text = re.sub(r"(?m)^[ \t]+(?=#|$)", "", text)
    indents = list(_INDENT.finditer(text))
    tabbed = next((indent for indent in indents if "\t" in indent[0]), None)
    if tabbed and not all(indent[0][0] == "\t" for indent in indents):
        line = text.count("\n", 0, tabbed.start()) + 1
        raise InputError(f"{file}:{line}: indented with a tab, and other lines with spaces")
    return _INDENT.sub(lambda indent: " " * len(indent[0].replace("\t", "  ")), text)


@dataclass(frozen=True)
class _Anchored:
    """An item that has an anchor, with the number of values that each alias of it adds."""

    item: YamlItem
    values: int


class _ItemBuilder:
    """Builds items from the parser's events.

    It checks the limits as it goes, so a file is refused before anything too large or too deep is
    built.
    """

    def __init__(self, text: str, file: str) -> None:
        self._text = text
        # A no-break space counts as a space, except between quotes, where `_scalar` restores it.
        self._events: Iterator[yaml.Event] = yaml.parse(text.replace("\xa0", " "), _LOADER)
        self._file = file
        self._anchors: dict[str, _Anchored] = {}
        self._values = 0

    def document(self) -> YamlItem:
        documents = []
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                documents.append(self._item(event, 1))
        filled = [document for document in documents if not document.null]
        if not filled:
            raise InputError(f"{self._file}: the file is empty")
        if len(filled) > 1:
            raise self._error(filled[1].line, "a second document starts here; a file holds one")
        return filled[0]

    def _item(self, event: yaml.Event, depth: int) -> YamlItem:
        assert isinstance(event, yaml.NodeEvent) and event.start_mark is not None
        line, before = event.start_mark.line + 1, self._values
        check_limit("MAX_YAML_DEPTH", MAX_YAML_DEPTH, depth, f"{self._file}:{line}: nesting")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(line, f"*{event.anchor} names no earlier anchor; {_QUOTE_GLOBS}")
            self._count(self._anchors[event.anchor].values)
            return self._anchors[event.anchor].item
        self._count(1)
        if isinstance(event, yaml.ScalarEvent):
            null = not event.style and event.value in _NULLS
            item = YamlItem(self._scalar(event), line, null)
        elif isinstance(event, yaml.SequenceStartEvent):
            item = YamlItem(self._children(depth), line)
        else:
            item = YamlItem(self._mapping(self._children(depth)), line)
        if event.anchor:
            self._anchors[event.anchor] = _Anchored(item, self._values - before)
        return item

    def _scalar(self, event: yaml.ScalarEvent) -> str:
        assert event.start_mark is not None and event.end_mark is not None
        written = self._text[event.start_mark.index : event.end_mark.index]
        if event.style not in ("'", '"') or "\xa0" not in written:
            return event.value
        # An anchor or a tag may come before the opening quote.
        return yaml.load(written[written.index(event.style) :], yaml.BaseLoader)

    def _children(self, depth: int) -> list[YamlItem]:
        children = []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            children.append(self._item(event, depth + 1))
        return children

    def _mapping(self, children: list[YamlItem]) -> dict[str, YamlItem]:
        own: dict[str, YamlItem] = {}
        merged: dict[str, YamlItem] = {}
        for key, item in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.content, str):
                raise self._error(key.line, "a key must be text")
            if key.content == "<<":
                for base in item.content if isinstance(item.content, list) else [item]:
                    if not isinstance(base.content, dict):
                        raise self._error(key.line, "<< merges only mappings")
                    merged |= {name: x for name, x in base.content.items() if name not in merged}
            elif key.content in own:
                first = own[key.content].line
                raise self._error(key.line, f"key {key.content!r} is also on line {first}")
            else:
                own[key.content] = item._replace(line=key.line)
        return own | {name: item for name, item in merged.items() if name not in own}

    def _count(self, values: int) -> None:
        self._values += values
        what = f"{self._file}: values, with aliases expanded"
        check_limit("MAX_YAML_VALUES", MAX_YAML_VALUES, self._values, what)

    def _error(self, line: int, message: str) -> InputError:
        return InputError(f"{self._file}:{line}: {message}")
