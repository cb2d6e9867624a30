"""`SetInfo`, which `Client.describe` returns, and the cache that makes it cheap to ask again."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorway.client.rpc.connection import AgentConnection
from tensorway.core.bounded_dict import BoundedDict
from tensorway.core.errors import InputError, WaitTimeoutError
from tensorway.core.limits import check_name
from tensorway.core.release import SUMMARIZE
from tensorway.protos.convert.layouts import decode_rank_layout, decode_set_layout
from tensorway.protos.requests_pb2 import Request, Summarize
from tensorway.protos.values_pb2 import RankLayout

_CACHED_SETS = 64
_POLL_SECONDS = 0.1
_ANSWER_SECONDS = 10.0


class TensorInfo(NamedTuple):
    """A whole tensor's shape, and the name of its dtype, such as "bfloat16"."""

    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class SetInfo:
    """What a set holds.

    - `tensors` maps each tensor's name to its `shape` and `dtype`.
    - `versions` lists the numbers of the versions that every rank holds, rising.
    - `epoch` identifies the run of the origin that wrote them. It changes when the origin restarts.
    """

    tensors: dict[str, TensorInfo] = field(repr=False)
    world_size: int
    versions: list[int]
    epoch: str


class Describer:
    """Remembers each set's tensors, so that the coordinator sends them only if they change."""

    def __init__(self, connection: AgentConnection) -> None:
        self._connection = connection
        self._known: BoundedDict[str, tuple[bytes, dict[str, TensorInfo]]] = BoundedDict(
            _CACHED_SETS
        )

    def describe(self, name: str, timeout: float, or_replica: bool = False) -> SetInfo:
        check_name(name, "a set's name")
        self._connection.require(SUMMARIZE, "describe")
        digest, tensors = self._known.get(name, (b"", {}))
        request = Request(summarize=Summarize(set=name, known_digest=digest, or_replica=or_replica))
        summary = self._connection.request(request).reply(timeout, "describe").summary
        if summary.HasField("tensors"):
            tensors = _decode_tensors(summary.tensors)
            self._known.put(name, (summary.digest, tensors))
        return SetInfo(dict(tensors), summary.world_size, list(summary.versions), summary.epoch)

    def source_tensors(self, name: str, timeout: float) -> dict[str, TensorInfo]:
        check_name(name, "a set's name")
        until = time.monotonic() + timeout
        while True:
            try:
                return self._tensors_now(name, max(timeout, _ANSWER_SECONDS))
            except InputError as error:
                if time.monotonic() >= until:
                    raise WaitTimeoutError(f"after {timeout:g} s, {error}") from None
            time.sleep(_POLL_SECONDS)

    def _tensors_now(self, name: str, timeout: float) -> dict[str, TensorInfo]:
        if SUMMARIZE in self._connection.features:
            return self.describe(name, timeout, or_replica=True).tensors
        # Release 0.1.0 can only send every rank's layout.
        layout = self._connection.request(Request(describe=name)).reply(timeout, "describe").layout
        holdings = decode_set_layout(layout).tensors
        return {name: TensorInfo(each.shape, each.dtype.name) for name, each in holdings.items()}


def _decode_tensors(message: RankLayout) -> dict[str, TensorInfo]:
    layout = decode_rank_layout(message)
    infos = [TensorInfo(holding.shape, holding.dtype.name) for holding in layout.holdings]
    numbers = layout.catalog.holding_of.tolist()
    return {name: infos[number] for name, number in zip(layout.catalog.names, numbers, strict=True)}
