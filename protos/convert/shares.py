"""An agent's share of its registers, to and from its messages."""

from collections.abc import Iterable, Iterator

from tensorway.core.cluster.registers import Slot
from tensorway.protos.grants_pb2 import Pool

PoolKey = tuple[str, bool]  # a device, and whether the pool is for runs that only send
Pools = dict[PoolKey, list[Slot]]


def encode_pools(pools: Pools) -> Iterator[Pool]:
    for (device, sends), ranges in pools.items():
        yield Pool(device=device, sends=sends, ranges=[n for each in ranges for n in each])


def decode_pools(messages: Iterable[Pool]) -> Pools:
    return {
        (pool.device, pool.sends): list(map(Slot, *(pool.ranges[n::3] for n in range(3))))
        for pool in messages
    }
