"""The limits that several packages enforce, and the checks for them.

A request that exceeds a limit is refused at once, and the error gives the limit's name.
"""

import re
from typing import TypeGuard

from tensorway.core.errors import InputError

MAX_DIMS = 8
MAX_SELECTED_DIMS = 4
MAX_SELECTED_INDICES = 1 << 22
MAX_PARTS = 64
MAX_LAYERS = 1024
MAX_TENSORS = 1_000_000
MAX_RANKS = 16_384
MAX_REGISTERS = 1024
MAX_MESSAGE_BYTES = 256 << 20
MAX_PENDING_REQUESTS = 16_384
MAX_PENDING_PULLS = 1024
MAX_UNREAD_MESSAGES = 100_000
MAX_CLIENTS = 4096
MAX_DESCRIPTORS = 4096
MAX_SNAPSHOTS = 16
MAX_HISTORY = 128
MAX_TAGS = 65_536
MAX_NAME_LENGTH = 256
# Where there may be thousands of descriptors, this many are passed, and then a reply is awaited.
# Linux counts those in transit against the sender's limit on open files, which is often 1,024.
DESCRIPTOR_BATCH = 128

_SURROGATE = re.compile(r"[\ud800-\udfff]")


def check_limit(name: str, limit: int, value: int, what: str) -> None:
    if value > limit:
        raise InputError(f"{what}: {value:,} is past the limit {name} of {limit:,}")


def is_text(value: object) -> TypeGuard[str]:
    """Return whether `value` is a string that protobuf can carry.

    It cannot carry a lone surrogate, which Python puts in file names that it cannot decode.
    """
    return isinstance(value, str) and (value.isascii() or not _SURROGATE.search(value))


def check_name(name: object, what: str) -> None:
    if not is_text(name) or not name:
        raise InputError(f"{what} must be text, not {name!r}")
    check_limit("MAX_NAME_LENGTH", MAX_NAME_LENGTH, len(name), f"characters in {what}")
