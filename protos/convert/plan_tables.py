"""Integer columns, to and from their compressed message."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorway.core.limits import MAX_MESSAGE_BYTES
from tensorway.protos import plan_pb2 as pb

_WIDTHS = (1, 2, 4, 8)


def encode_table(columns: Sequence[NDArray[Any]]) -> pb.Table:
    """Stores differences between rows, which are tiny: most columns are constant or count up."""
    values = np.array(columns, np.int64)
    differences = values.copy()
    differences[:, 1:] -= values[:, :-1]
    reach = np.abs(differences).max(axis=1, initial=0).tolist()
    widths = [next(w for w in _WIDTHS if most < 1 << (8 * w - 1)) if most else 0 for most in reach]
    parts = [
        column.astype(f"<i{width}").tobytes()
        for column, width in zip(differences, widths, strict=True)
        if width
    ]
    data = zlib.compress(b"".join(parts), 1)
    return pb.Table(rows=values.shape[1], widths=bytes(widths), data=data)


def decode_table(message: pb.Table, column_count: int) -> NDArray[np.int64]:
    """Returns an array of [column, row]. A malformed message raises ValueError or zlib.error."""
    rows, widths = message.rows, message.widths
    if len(widths) != column_count or not set(widths) <= {0, *_WIDTHS}:
        raise ValueError("a table has the wrong columns")
    if rows * column_count > MAX_MESSAGE_BYTES:
        raise ValueError("a table is too large")
    data = zlib.decompressobj().decompress(message.data, rows * sum(widths) + 1)
    if len(data) != rows * sum(widths):
        raise ValueError("a table's data does not match its rows")
    columns = np.zeros((column_count, rows), np.int64)
    at = 0
    for column, width in zip(columns, widths, strict=True):
        if width:
            column[:] = np.frombuffer(data, f"<i{width}", rows, at)
            at += rows * width
    return columns.cumsum(axis=1)
