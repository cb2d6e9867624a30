"""Plans and problems, to and from bytes."""

import weakref
import zlib
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from tensorway.core.cluster.links import Link
from tensorway.core.cluster.topology import DeviceId, HopOptions, Topology, TransportKind
from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_DIMS
from tensorway.core.plans.problem import CopyProblem
from tensorway.core.plans.program import (
    STAGE,
    STEP,
    Binding,
    Channel,
    Lane,
    NodePlan,
    PieceTable,
    Program,
)
from tensorway.core.tensors.layout import RankLayout, SetLayout
from tensorway.protos import plan_pb2 as pb
from tensorway.protos import values_pb2
from tensorway.protos.convert.layouts import decode_rank_layout, encode_rank_layout
from tensorway.protos.convert.plan_tables import decode_table, encode_table
from tensorway.protos.convert.values import (
    decode_device_id,
    decode_hints,
    decode_topology,
    encode_device_id,
    encode_hints,
    encode_topology,
)

# The nodes of equal replicas share one piece table, so it is encoded only once.
_packed_pieces: weakref.WeakKeyDictionary[PieceTable, pb.PieceTable] = weakref.WeakKeyDictionary()


def encode_node_plan(plan: NodePlan) -> bytes:
    programs = plan.programs
    class_tables = {id(b.class_of): b.class_of for program in programs for b in program.bindings}
    table_number = {key: number for number, key in enumerate(class_tables)}
    names: dict[str, int] = {}
    channels = [_channel_row(channel, names) for p in programs for channel in p.channels]
    options = bytes(channel.options for p in programs for channel in p.channels)
    message = pb.NodePlan(
        pieces=_encode_pieces(plan.pieces),
        class_tables=[encode_table([table]) for table in class_tables.values()],
        programs=[_encode_program(program, table_number) for program in programs],
        stages=_encode_records([program.stages for program in programs], STAGE),
        steps=_encode_records([program.steps for program in programs], STEP),
        channels=_encode_rows(channels, 7),
        lanes=_encode_rows([lane for program in programs for lane in program.lanes], 2),
        names=names,
        channel_options=options if any(options) else b"",
    )
    return message.SerializeToString(deterministic=True)


def decode_node_plan(payload: bytes) -> NodePlan:
    try:
        message = pb.NodePlan.FromString(payload)
        return NodePlan(_decode_pieces(message.pieces), _decode_programs(message))
    except (DecodeError, IndexError, ValueError, zlib.error) as error:
        raise InputError(f"malformed plan: {error}") from None


def _encode_rows(rows: Sequence[tuple[int, ...]], width: int) -> pb.Table:
    return encode_table(list(np.array(rows, np.int64).reshape(-1, width).T))


def _encode_records(parts: list[NDArray[np.void]], dtype: np.dtype[Any]) -> pb.Table:
    # Join them as bytes, because NumPy would join structured arrays slowly, field by field.
    records = np.frombuffer(b"".join(part.tobytes() for part in parts), dtype)
    return encode_table([records[name] for name in dtype.names or ()])


def _decode_records(message: pb.Table, dtype: np.dtype[Any]) -> NDArray[np.void]:
    names = dtype.names or ()
    columns = decode_table(message, len(names))
    records = np.zeros(message.rows, dtype)
    for name, column in zip(names, columns, strict=True):
        records[name] = column
    return records


def _channel_row(channel: Channel, names: dict[str, int]) -> tuple[int, ...]:
    node, device, network, peer_network = (
        names.setdefault(name, len(names))
        for name in (*channel.peer, channel.network, channel.peer_network)
    )
    return node, device, channel.outgoing, channel.transport, network, peer_network, channel.stripe


def _encode_program(program: Program, table_number: dict[int, int]) -> pb.Program:
    return pb.Program(
        device=encode_device_id(program.device),
        bindings=[
            pb.Binding(
                set_name=binding.set_name,
                rank=binding.rank,
                is_destination=binding.is_destination,
                class_table=table_number[id(binding.class_of)],
            )
            for binding in program.bindings
        ],
        stages=len(program.stages),
        steps=len(program.steps),
        channels=len(program.channels),
        lanes=len(program.lanes),
    )


def _decode_programs(message: pb.NodePlan) -> tuple[Program, ...]:
    class_tables = [decode_table(table, 1)[0].astype(np.int32) for table in message.class_tables]
    names = list(message.names)
    channels = tuple(
        Channel(
            DeviceId(names[n], names[d]), bool(out), TransportKind(t), names[a], names[b], stripe
        )
        for n, d, out, t, a, b, stripe in decode_table(message.channels, 7).T.tolist()
    )
    if message.channel_options:
        pairs = zip(channels, message.channel_options, strict=True)
        channels = tuple(channel._replace(options=HopOptions(bits)) for channel, bits in pairs)
    lanes = tuple(Lane(*row) for row in decode_table(message.lanes, 2).T.tolist())
    programs = message.programs
    parts = zip(
        _split(_decode_records(message.stages, STAGE), (p.stages for p in programs)),
        _split(_decode_records(message.steps, STEP), (p.steps for p in programs)),
        _split(channels, (p.channels for p in programs)),
        _split(lanes, (p.lanes for p in programs)),
        strict=True,
    )
    return tuple(
        Program(
            decode_device_id(program.device),
            tuple(
                Binding(b.set_name, b.rank, b.is_destination, class_tables[b.class_table])
                for b in program.bindings
            ),
            *tables,
        )
        for program, tables in zip(programs, parts, strict=True)
    )


def _split(rows: Any, counts: Iterable[int]) -> list[Any]:
    starts = list(accumulate(counts, initial=0))
    if starts[-1] != len(rows):
        raise ValueError("its programs do not add up to its tables")
    return [rows[start:stop] for start, stop in pairwise(starts)]


def _encode_pieces(table: PieceTable) -> pb.PieceTable:
    if table not in _packed_pieces:
        numbers: dict[tuple[str, ...], int] = {}
        dims = np.array([numbers.setdefault(names, len(numbers)) for names in table.class_dims])
        padding = ((0, 0), (0, MAX_DIMS - table.offset.shape[1]))
        offset, beyond_one = table.offset, table.extent - 1
        if padding[1][1]:
            offset, beyond_one = np.pad(offset, padding), np.pad(beyond_one, padding)
        boxes = (*offset.T, *beyond_one.T, *table.seam.T)
        _packed_pieces[table] = pb.PieceTable(
            rows=encode_table([table.tensor_class, table.wire, *boxes]),
            classes=encode_table([table.class_size, dims]),
            dims=[pb.DimNames(names=names) for names in numbers],
        )
    return _packed_pieces[table]


def _decode_pieces(message: pb.PieceTable) -> PieceTable:
    rows = decode_table(message.rows, 4 + 2 * MAX_DIMS)
    sizes, dims = decode_table(message.classes, 2)
    names = [tuple(each.names) for each in message.dims]
    return PieceTable(
        rows[0].astype(np.int32),
        rows[1].astype(np.uint8),
        rows[2 : 2 + MAX_DIMS].T.copy(),
        rows[2 + MAX_DIMS : -2].T.copy() + 1,
        sizes,
        tuple(names[number] for number in dims.tolist()),
        rows[-2:].T.copy(),
    )


def encode_problem(topology: Topology, problem: CopyProblem) -> bytes:
    """Writes each distinct rank layout, and each distinct catalog, only once."""
    message = pb.Problem(
        topology=encode_topology(topology),
        names=None if problem.names is None else values_pb2.Names(names=sorted(problem.names)),
        hints=encode_hints(problem.hints),
        broken_links=[pb.NodePair(first=a, second=b) for a, b in sorted(problem.broken_links)],
        paged=problem.paged,
        variant=problem.variant,
        coded=problem.coded,
    )
    for link, speed in problem.slow_links.items():
        message.slow_links.add(**link._asdict(), speed=speed)
    layouts: dict[bytes, int] = {}
    catalogs: dict[bytes, int] = {}

    def number_of(rank: RankLayout) -> int:
        if rank.digest not in layouts:
            layouts[rank.digest] = len(layouts)
            encoded = encode_rank_layout(rank)
            message.catalog_of.append(catalogs.setdefault(encoded.catalog, len(catalogs)))
            message.layouts.add(holdings=encoded.holdings)
        return layouts[rank.digest]

    sides = ((message.sources, problem.sources), (message.destinations, problem.destinations))
    for side, sets in sides:
        for layout in sets:
            ranks = [number_of(rank) for rank in layout.ranks]
            side.add(name=layout.name, ranks=ranks, devices=map(encode_device_id, layout.devices))
    message.catalogs.extend(catalogs)
    return message.SerializeToString()


def decode_problem(payload: bytes) -> tuple[Topology, CopyProblem]:
    message = pb.Problem.FromString(payload)
    catalogs = list(message.catalogs)
    layouts = [
        decode_rank_layout(values_pb2.RankLayout(catalog=catalogs[n], holdings=layout.holdings))
        for n, layout in zip(message.catalog_of, message.layouts, strict=True)
    ]

    def decode_set(each: pb.ProblemSet) -> SetLayout:
        devices = tuple(map(decode_device_id, each.devices))
        return SetLayout(each.name, tuple(layouts[number] for number in each.ranks), devices)

    return decode_topology(message.topology), CopyProblem(
        tuple(map(decode_set, message.sources)),
        tuple(map(decode_set, message.destinations)),
        frozenset(message.names.names) if message.HasField("names") else None,
        decode_hints(message.hints),
        frozenset((pair.first, pair.second) for pair in message.broken_links),
        message.paged,
        message.variant,
        slow_links={Link(s.owner, s.network, s.direction): s.speed for s in message.slow_links},
        coded=message.coded,
    )
