"""Layouts, to and from their messages."""

import weakref
import zlib
from itertools import pairwise

import numpy as np

from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_MESSAGE_BYTES, MAX_TENSORS, check_limit
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.layout import Catalog, Holding, RankLayout, SetLayout
from tensorway.core.tensors.quantized import FORMATS
from tensorway.protos import values_pb2 as pb
from tensorway.protos.convert.values import decode_device_id, encode_device_id

# Most ranks of a set have the same catalog, so each catalog is encoded, decoded and stored once.
_packed: weakref.WeakKeyDictionary[Catalog, bytes] = weakref.WeakKeyDictionary()
_parsed: weakref.WeakValueDictionary[bytes, Catalog] = weakref.WeakValueDictionary()


def encode_rank_layout(layout: RankLayout) -> pb.RankLayout:
    holdings = [
        pb.Holding(
            dtype=holding.dtype,
            shape=holding.shape,
            dims=holding.dims,
            box_count=len(holding.boxes),
            boxes=[n for box in holding.boxes for n in (*box.offset, *box.extent)],
            format=holding.format.number if holding.format else 0,
            is_scales=holding.is_scales,
        )
        for holding in layout.holdings
    ]
    return pb.RankLayout(catalog=_pack_catalog(layout.catalog), holdings=holdings)


def decode_rank_layout(message: pb.RankLayout) -> RankLayout:
    try:
        catalog = _parse_catalog(message.catalog)
        holdings = tuple(map(_decode_holding, message.holdings))
    except (ValueError, zlib.error) as error:
        raise InputError(f"malformed layout: {error}") from None
    if catalog.holding_of.view(np.uint32).max(initial=0) >= max(len(holdings), not catalog.names):
        raise InputError("malformed layout: a tensor has no holding")
    return RankLayout(catalog, holdings)


def encode_set_layout(layout: SetLayout) -> pb.SetLayout:
    return pb.SetLayout(
        name=layout.name,
        ranks=map(encode_rank_layout, layout.ranks),
        devices=map(encode_device_id, layout.devices),
    )


def decode_set_layout(message: pb.SetLayout) -> SetLayout:
    return SetLayout(
        message.name,
        tuple(map(decode_rank_layout, message.ranks)),
        tuple(map(decode_device_id, message.devices)),
    )


def _decode_holding(message: pb.Holding) -> Holding:
    shape, numbers = tuple(message.shape), tuple(message.boxes)
    ndim = len(shape)
    if len(numbers) != 2 * ndim * message.box_count or message.box_count > MAX_TENSORS:
        raise ValueError("its boxes do not match their count")
    starts = (2 * ndim * number for number in range(message.box_count))
    boxes = (Box(numbers[at : at + ndim], numbers[at + ndim : at + 2 * ndim]) for at in starts)
    if message.format and message.format not in FORMATS:
        raise ValueError(f"this release knows no quantised format {message.format}")
    quantized = FORMATS.get(message.format), message.is_scales
    return Holding(DType(message.dtype), shape, tuple(boxes), tuple(message.dims), *quantized)


def _pack_catalog(catalog: Catalog) -> bytes:
    if catalog not in _packed:
        count = len(catalog.names).to_bytes(4, "little")
        names = "\0".join(catalog.names).encode()
        _packed[catalog] = zlib.compress(count + catalog.holding_of.tobytes() + names, 1)
    return _packed[catalog]


def _parse_catalog(packed: bytes) -> Catalog:
    catalog = _parsed.get(packed)
    if catalog is None:
        raw = zlib.decompressobj().decompress(packed, MAX_MESSAGE_BYTES + 1)
        check_limit("MAX_MESSAGE_BYTES", MAX_MESSAGE_BYTES, len(raw), "bytes of tensor names")
        count = int.from_bytes(raw[:4], "little")
        check_limit("MAX_TENSORS", MAX_TENSORS, count, "tensors")
        holding_of = np.frombuffer(raw, np.int32, count, 4).copy()
        names = tuple(raw[4 + 4 * count :].decode().split("\0", count)) if count else ()
        if len(names) != count or any(a >= b for a, b in pairwise(names)):
            raise ValueError("its names are not sorted, or do not match their count")
        catalog = _parsed[packed] = Catalog(names, holding_of)
        _packed[catalog] = packed
    return catalog
