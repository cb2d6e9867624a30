"""Finds the scales of a quantised view in host memory, and the checksums of ranks and views.

The backend calls these on a background thread, and keeps the rank's memory mapped meanwhile.
"""

import threading
from functools import partial

import numpy as np

from tensorway.backends.host.copiers import CopierPool
from tensorway.backends.kernel.build import MappedRank
from tensorway.backends.kernel.checksum import checksum, locate_region
from tensorway.backends.kernel.quantized import QuantizedRank
from tensorway.backends.kernel.stream import HostStream
from tensorway.backends.kernel.table import CopyTable
from tensorway.core.plans.run import Picks
from tensorway.core.tensors.region import Region
from tensorway.formats.boxes import blocks

_SLICE = 2 << 20  # elements
_CODES_AT_ONCE = 256 << 10


def allocate(size: int) -> tuple[int, object]:
    buffer = np.empty(size, np.uint8)
    return buffer.ctypes.data, buffer


def measure(view: QuantizedRank, copiers: CopierPool) -> bytes:
    """Fills the view's scales, and returns its partial scales."""
    if size := view.measured.size:
        stream, starts, finished = _stream(view.measured), range(0, size, _SLICE), threading.Event()
        slices = (partial(stream.measure, at, min(at + _SLICE, size)) for at in starts)
        copiers.share(slices, len(starts), finished.set)
        finished.wait()  # No slice waits for anything.
    packed = np.empty(view.partial_scales.size, np.uint8)
    if len(packed):
        _stream(view.partial_scales).pack(0, len(packed), packed.ctypes.data)
    return packed.tobytes()


def replace_partial_scales(view: QuantizedRank, scales: bytes) -> None:
    _stream(view.partial_scales).unpack(0, len(scales), np.frombuffer(scales, np.uint8).ctypes.data)


def checksum_of(rank: MappedRank, region: Region) -> int:
    """Codes that are stored nowhere are made a part at a time."""
    holding, address, strides = locate_region(rank, region)
    tensor = np.array([rank.layout.catalog.index[region.tensor]]) if holding.format else None
    if tensor is None or rank.quantizing_rows(tensor, region.shard, region.box) is None:
        return checksum(region, holding, address, strides)
    codes, total = np.empty(_CODES_AT_ONCE, np.uint8), 0
    for box in blocks(region.box, len(codes)):
        rows = rank.quantizing_rows(tensor, region.shard, box)
        assert rows is not None
        _stream(CopyTable(rows, (), ())).pack(0, box.size, codes.ctypes.data)
        total += checksum(region._replace(box=box), holding, codes.ctypes.data, (box.extent[1], 1))
    return total % 2**64


def _stream(table: CopyTable) -> HostStream:
    return HostStream(table, Picks(), Picks())
