"""Runs, memory maps and regions, to and from their messages."""

from collections.abc import Iterable, Mapping

import numpy as np

from tensorway.core.cluster.registers import Slot
from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_DIMS
from tensorway.core.plans.run import Coding, Endpoint, Picks, Run
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.memory_map import MemoryMap, Segment
from tensorway.core.tensors.region import Region
from tensorway.protos import local_pb2, runs_pb2
from tensorway.protos.convert.values import decode_device_id

_EVERYTHING = Picks()


def encode_picks(picks: Picks) -> runs_pb2.Picks:
    return runs_pb2.Picks(
        fixed={dim: indices.tobytes() for dim, indices in picks.fixed.items()},
        paged_dims=picks.paged_dims,
        pages=picks.pages.tobytes(),
    )


def decode_endpoint(message: runs_pb2.Run.Endpoint) -> Endpoint:
    return Endpoint(message.host, message.port, message.binds_proof)


def decode_run(message: runs_pb2.Run, memories: Mapping[tuple[str, int], int]) -> Run:
    return Run(
        attempt=message.attempt,
        plan_id=message.plan_id,
        memories=memories,
        slots={entry.device: _decode_slots(list(entry.slots)) for entry in message.slots},
        endpoints={
            (decode_device_id(at.device), at.network): decode_endpoint(at)
            for at in message.endpoints
        },
        source=_decode_picks(message.source),
        destination=_decode_picks(message.destination),
        transfer=message.transfer,
        coding=_decode_coding(message.coding) if message.HasField("coding") else None,
    )


def encode_memory_map(memory: MemoryMap) -> local_pb2.MemoryMap:
    return local_pb2.MemoryMap(
        segments=[local_pb2.MemoryMap.Segment(**each._asdict()) for each in memory.segments],
        segment=memory.segment.tobytes(),
        offset=memory.offset.tobytes(),
        strides=memory.strides.tobytes(),
    )


def decode_memory_map(message: local_pb2.MemoryMap) -> MemoryMap:
    try:
        return MemoryMap(
            tuple(
                Segment(each.size, each.cuda_handle, tuple(each.vmm_sizes), each.vmm_address)
                for each in message.segments
            ),
            np.frombuffer(message.segment, np.int32),
            np.frombuffer(message.offset, np.int64),
            np.frombuffer(message.strides, np.int64).reshape(-1, MAX_DIMS),
        )
    except ValueError as error:
        raise InputError(f"malformed memory map: {error}") from None


def encode_regions(regions: Iterable[Region]) -> runs_pb2.Regions:
    return runs_pb2.Regions(
        regions=[
            runs_pb2.Region(
                tensor=tensor,
                shard=shard,
                offset=box.offset,
                extent=box.extent,
                dtype=dtype,
                dims=dims,
            )
            for tensor, shard, box, dtype, dims in regions
        ]
    )


def decode_regions(message: runs_pb2.Regions) -> list[Region]:
    return [
        Region(
            r.tensor, r.shard, Box(tuple(r.offset), tuple(r.extent)), DType(r.dtype), tuple(r.dims)
        )
        for r in message.regions
    ]


def _decode_coding(message: runs_pb2.Run.Coding) -> Coding:
    return Coding(message.base if message.HasField("base") else None)


def _decode_slots(numbers: list[int]) -> list[Slot]:
    return list(map(Slot, numbers[0::3], numbers[1::3], numbers[2::3]))


def _decode_picks(message: runs_pb2.Picks) -> Picks:
    fixed = {dim: np.frombuffer(indices, np.int64) for dim, indices in message.fixed.items()}
    if not message.paged_dims:
        return Picks(fixed) if fixed else _EVERYTHING
    pages = np.frombuffer(message.pages, np.int64).reshape(-1, len(message.paged_dims))
    return Picks(fixed, tuple(message.paged_dims), pages)
