"""Sets up the log of a daemon or a worker, which writes one line for each record to stderr.

Each process calls `set_up_logging` as it starts. Whatever a call passes as `extra` becomes named
fields. Control characters are escaped, so a user's text can never look like a record of its own.
"""

import json
import logging
import os
import re
import sys
from datetime import UTC, datetime

from tensorway.core.errors import InputError
from tensorway.telemetry.switches import is_on
from tensorway.telemetry.text import printable

_LEVELS = ("debug", "info", "warning", "error")
_NOT_FIELDS = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}
_BARE_VALUE = re.compile(r"[\w./:@+-]+")


def set_up_logging(process_label: str) -> None:
    """Applies TENSORWAY_LOG_LEVEL and TENSORWAY_LOG_JSON. A second call replaces the first."""
    level = os.environ.get("TENSORWAY_LOG_LEVEL", "").strip().lower() or "info"
    if level not in _LEVELS:
        raise InputError(f"TENSORWAY_LOG_LEVEL is {level!r}: write one of {', '.join(_LEVELS)}")
    formatter = JsonFormatter if is_on("TENSORWAY_LOG_JSON") else TextFormatter
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(formatter(process_label))
    logger = logging.getLogger("tensorway")
    logger.handlers = [handler]
    logger.setLevel(level.upper())
    logger.propagate = False


class _Formatter(logging.Formatter):
    def __init__(self, process_label: str) -> None:
        super().__init__()
        self._label = process_label

    def _standard_fields(self, record: logging.LogRecord) -> dict[str, str]:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        return {
            "time": time.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "process": self._label,
            "message": record.getMessage(),
        }

    def _extra_fields(self, record: logging.LogRecord) -> dict[str, object]:
        return {key: value for key, value in vars(record).items() if key not in _NOT_FIELDS}

    def _traceback(self, record: logging.LogRecord) -> str:
        return self.formatException(record.exc_info) if record.exc_info else ""


class TextFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = "{time} {level:<7} [{process}] {message}".format_map(self._standard_fields(record))
        line += "".join(
            f" {key}={_field_text(value)}" for key, value in self._extra_fields(record).items()
        )
        # The traceback is indented, so that a user's text in an exception's message cannot look
        # like a new record.
        traceback = [f"    {part}" for part in self._traceback(record).splitlines()]
        return "\n".join(map(printable, [line, *traceback]))


class JsonFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, object] = {**self._standard_fields(record), "logger": record.name}
        entry |= {
            key: value for key, value in self._extra_fields(record).items() if key not in entry
        }
        if traceback := self._traceback(record):
            entry["traceback"] = traceback
        return json.dumps(entry, default=str)


def _field_text(value: object) -> str:
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    text = str(value)
    return text if _BARE_VALUE.fullmatch(text) else json.dumps(text, ensure_ascii=False)
