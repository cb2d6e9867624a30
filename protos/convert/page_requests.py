"""Splits a request to copy pages into its page indices and everything else, which is its form.

Requests with the same form can use the same plan.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorway.protos.requests_pb2 import Copy

Lists = dict[str, NDArray[np.int64]]


class PageRequest(NamedTuple):
    form: bytes  # equal for requests that differ only in their page indices
    reads: Lists
    writes: Lists


def split_page_request(request: Copy) -> PageRequest | None:
    """Returns None unless the request is an untagged copy to one set, with a list of indices for
    each selected dimension on both sides.
    """
    if request.tag or len(request.destinations) != 1 or not request.source.dims:
        return None
    form = Copy()
    form.CopyFrom(request)
    sides: list[Lists] = []
    for side in (form.source, form.destinations[0]):
        sides.append({})
        for each in side.dims:
            if not each.HasField("indices") or len(each.indices) % 8:
                return None
            sides[-1][each.dim], each.indices = np.frombuffer(each.indices, np.int64), b""
    if sides[0].keys() != sides[1].keys():
        return None
    return PageRequest(form.SerializeToString(), *sides)
