"""A plan in the form that the coordinator keeps: serialised, with what it needs to start an
attempt.

The coordinator calls `compile_plan`, which has no state and so may run in another process.
`problem_key` must cover every part of a problem that can change its plan.
"""

import builtins
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_

from tensorway.core.cluster.topology import DeviceId, HopOptions, Topology
from tensorway.core.plans.problem import CopyProblem
from tensorway.core.plans.program import NodePlan
from tensorway.core.tensors.layout import digest_of
from tensorway.planner.passes import plan_copy
from tensorway.protos import plan_pb2 as pb
from tensorway.protos.convert.plans import encode_node_plan
from tensorway.protos.convert.values import decode_device_id, encode_device_id


@dataclass(frozen=True)
class NodeShare:
    """One node's part of a compiled plan."""

    payload: bytes  # the input of `decode_node_plan`
    slot_sizes: Mapping[str, list[int]]  # by device name, for each device that has a program
    sources: tuple[tuple[str, int], ...]  # (set, rank) of the ranks that are read
    # Each channel's peer, with the network on which it is reached. That is "" for a peer on this
    # node.
    peers: tuple[tuple[DeviceId, str], ...]
    options: HopOptions = HopOptions.NONE  # of all its channels together

    @classmethod
    def of(cls, plan: NodePlan) -> "NodeShare":
        bindings = [binding for program in plan.programs for binding in program.bindings]
        peers = (
            (channel.peer, channel.peer_network if channel.outgoing else channel.network)
            for program in plan.programs
            for channel in program.channels
        )
        return cls(
            encode_node_plan(plan),
            {program.device.name: program.slot_sizes for program in plan.programs},
            tuple((b.set_name, b.rank) for b in bindings if not b.is_destination),
            tuple(dict.fromkeys(peers)),
            reduce(or_, {c.options for p in plan.programs for c in p.channels}, HopOptions.NONE),
        )


@dataclass(frozen=True)
class CachedPlan:
    id: builtins.bytes
    bytes: int  # the bytes written to destinations; for one page, if the problem is paged
    seconds: float  # the time that planning took
    nodes: Mapping[str, NodeShare]
    is_improvable: bool = False  # `Plan` explains this field and the next.
    fans_out: bool = False
    warnings: tuple[str, ...] = ()  # for the requester of each transfer that uses the plan
    link_seconds: float = 0.0  # `link_load` explains this field and the next.
    busiest_device_bytes: int = 0

    @cached_property
    def compresses(self) -> bool:
        """Whether some hop asks for compression."""
        return any(HopOptions.COMPRESS in share.options for share in self.nodes.values())

    @cached_property
    def footprint(self) -> int:
        """An estimate of the bytes of memory that this plan takes."""
        return sum(len(s.payload) + 64 * len(s.peers) + 1024 for s in self.nodes.values())

    @cached_property
    def is_restricted(self) -> bool:
        """Whether some hop is encrypted, or has an end that accepts no connections."""
        return any(share.options.is_restricted for share in self.nodes.values())

    def to_bytes(self) -> builtins.bytes:
        return pb.CachedPlan(
            id=self.id,
            written=self.bytes,
            seconds=self.seconds,
            nodes=[_encode_share(name, share) for name, share in self.nodes.items()],
            is_improvable=self.is_improvable,
            fans_out=self.fans_out,
            warnings=self.warnings,
            link_seconds=self.link_seconds,
            busiest_device_bytes=self.busiest_device_bytes,
        ).SerializeToString()

    @classmethod
    def from_bytes(cls, payload: builtins.bytes) -> "CachedPlan":
        m = pb.CachedPlan.FromString(payload)
        nodes = {share.node: _decode_share(share) for share in m.nodes}
        return cls(
            m.id,
            m.written,
            m.seconds,
            nodes,
            m.is_improvable,
            m.fans_out,
            tuple(m.warnings),
            m.link_seconds,
            m.busiest_device_bytes,
        )


def compile_plan(topology: Topology, problem: CopyProblem) -> CachedPlan:
    started = time.perf_counter()
    plan = plan_copy(topology, problem)
    nodes = {name: NodeShare.of(node_plan) for name, node_plan in plan.nodes.items()}
    plan_id = digest_of(problem_key(problem), *(share.payload for share in nodes.values()))
    seconds = time.perf_counter() - started
    return CachedPlan(
        plan_id,
        plan.bytes,
        seconds,
        nodes,
        plan.is_improvable,
        plan.fans_out,
        plan.warnings,
        plan.link_seconds,
        plan.busiest_device_bytes,
    )


def problem_key(problem: CopyProblem) -> bytes:
    names = b"" if problem.names is None else "\0".join(["only", *sorted(problem.names)]).encode()
    rest = (len(problem.sources), problem.hints, sorted(problem.broken_links), problem.paged)
    layouts = (layout.digest for layout in problem.sources + problem.destinations)
    slow = sorted(problem.slow_links.items())
    return digest_of(repr((*rest, problem.coded, *slow)).encode(), names, problem.variant, *layouts)


def _encode_share(name: str, share: NodeShare) -> pb.NodeShare:
    message = pb.NodeShare(node=name, payload=share.payload, options=share.options)
    for device_name, sizes in share.slot_sizes.items():
        message.slots.add(device=device_name, sizes=sizes)
    for set_name, rank in share.sources:
        message.sources.add(set_name=set_name, rank=rank)
    for device, network in share.peers:
        message.peers.add(device=encode_device_id(device), network=network)
    return message


def _decode_share(message: pb.NodeShare) -> NodeShare:
    return NodeShare(
        message.payload,
        {slots.device: list(slots.sizes) for slots in message.slots},
        tuple((source.set_name, source.rank) for source in message.sources),
        tuple((decode_device_id(p.device), p.network) for p in message.peers),
        HopOptions(message.options),
    )
