"""A real coordinator in this process, so that the test can see which thread touches what."""

import asyncio
import sys
import threading
from pathlib import Path

import grpc
import numpy as np
import pytest

from tensorway import planner
from tensorway.coordinator import registry
from tensorway.coordinator.config import CoordinatorConfig
from tensorway.coordinator.registry.nodes import NodeRecord
from tensorway.coordinator.server import serve
from tensorway.core.cluster.registers import RegisterSet
from tensorway.core.cluster.topology import Device, DeviceId, Node
from tensorway.core.system.address import Address
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.layout import Holding, RankLayout
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.layouts import encode_rank_layout
from tensorway.protos.convert.values import encode_node
from tensorway.protos.coordinator_pb2_grpc import CoordinatorStub
from tensorway.protos.requests_pb2 import Copy, Request, Selection
from tensorway.protos.runs_pb2 import Finished

AGENTS = 48
GUARDED = [str(Path(package.__file__).parent) for package in (planner, registry)]


def registers_of(number):
    return RegisterSet.uniform(1 + number % 3, 1024 * (1 + number))


def rank(number, name, attachment):
    shape = (4 + number, 8)
    layout = RankLayout.of({"w": Holding(DType.float32, shape, (Box.whole(shape),))})
    state = pb.RankState(attachment=attachment)
    return pb.Rank(
        set=name, world_size=1, device="cpu:0", layout=encode_rank_layout(layout), state=state
    )


async def onboard_and_copy(address, number):
    """An agent's side of the wire: it onboards, asks for a copy, and waits for its program."""
    async with grpc.aio.insecure_channel(str(address)) as channel:
        stub = CoordinatorStub(channel)
        node = Node(f"node-{number}", (Device("cpu:0", registers_of(number)),))
        request = pb.OnboardNodeAgentRequest(
            node=encode_node(node), incarnation=1, ports=pb.Ports(ports={"cpu:0": 1})
        )
        await asyncio.sleep(0.01 * number)
        link = (await stub.OnboardNodeAgent(request, timeout=60)).link
        copy = Copy(source=Selection(set=f"a{number}"), destinations=[Selection(set=f"b{number}")])
        reports = [
            pb.Report(attach=rank(number, f"a{number}", 2 * number + 1)),
            pb.Report(attach=rank(number, f"b{number}", 2 * number + 2)),
            pb.Report(request=Request(id=1, copy=copy)),
        ]
        stream = stub.Link(timeout=120)
        await stream.write(pb.Upstream(link=link, reports=reports))
        command = (await stream.read()).commands[0]
        assert command.prepare.plan, command
        finished = Finished(attempt=command.prepare.run.attempt, written=(4 + number) * 8 * 4)
        await stream.write(pb.Upstream(reports=[pb.Report(finished=finished)]))
        (reply,) = (command.reply for command in (await stream.read()).commands)
        assert reply.result.bytes == (4 + number) * 8 * 4


def test_only_the_executor_touches_the_planner_and_the_registries():
    threads, register_sets = {folder: set() for folder in GUARDED}, {}

    def watch(frame, event, _):
        code = frame.f_code
        if event == "return" and code.co_name == "add_participant":
            register_sets.update(frame.f_locals["self"].register_sets)
        # Decoding a child's answer makes a value, and touches no state.
        stateful = "self" in code.co_varnames[:1] and not code.co_qualname.startswith("CachedPlan")
        for folder in GUARDED if event == "call" and stateful else ():
            if code.co_filename.startswith(folder):
                threads[folder].add(threading.current_thread().name)

    async def main():
        stopping, listening = asyncio.Event(), asyncio.Future()
        config = CoordinatorConfig(Address("127.0.0.1", 0), deadline=300)
        server = asyncio.create_task(serve(config, listening.set_result, stopping))
        address = await asyncio.wait_for(listening, 60)
        try:
            await asyncio.gather(*(onboard_and_copy(address, n) for n in range(AGENTS)))
        finally:
            stopping.set()
            await server

    threading.setprofile(watch)
    sys.setprofile(watch)
    try:
        asyncio.run(main())
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    assert list(threads.values()) == [{"executor"}] * 2
    assert register_sets == {DeviceId(f"node-{n}", "cpu:0"): registers_of(n) for n in range(AGENTS)}


@pytest.mark.parametrize("seed", range(20))
def test_slots_never_overlap_or_leave_their_registers(seed):
    random = np.random.default_rng(seed)
    registers = RegisterSet(tuple(8 * random.integers(1, 40, 3)))
    owner, taken = [np.zeros(size, int) for size in registers.sizes], []
    placed = 0
    for _ in range(30):
        sizes = (8 * random.integers(1, 10, 3)).tolist()
        if (slots := registers.place(sizes, taken)) is None:
            register, offset, size = taken.pop(random.integers(len(taken))) if taken else (0, 0, 0)
            owner[register][offset : offset + size] = 0
            continue
        taken += slots
        placed += 1
        for (register, offset, size), wanted in zip(slots, sizes, strict=True):
            assert owner[register][offset : offset + size].tolist() == [0] * wanted
            owner[register][offset : offset + size] = 1
    assert placed >= 8  # or a `place` that never finds room would pass


def test_large_transfers_leave_slots_for_a_small_one():
    record = NodeRecord(Node("a", (Device("cpu:0", RegisterSet.uniform(3, 64)),)), None, {})
    assert record.find_slots("cpu:0", [64] * 3, large=True) is not None
    for _ in range(2):
        record.take({"cpu:0": record.find_slots("cpu:0", [64], large=True)})
    assert record.find_slots("cpu:0", [64], large=True) is None
    assert record.find_slots("cpu:0", [64], large=False) == [(2, 0, 64)]
