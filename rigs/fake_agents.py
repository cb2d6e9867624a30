"""Runs many fake agents in one process. Each onboards on its own connection, and sends heartbeats.

It prints a line once all are onboarded. When its input ends, it prints how many have lost their
connection.
"""

import asyncio
import os
import secrets
import sys

import grpc

from tensorway.core.cluster.registers import DEFAULT_REGISTERS
from tensorway.core.cluster.topology import Device, Node
from tensorway.core.deadlines import Deadlines
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import Address
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.values import encode_node
from tensorway.protos.coordinator_pb2_grpc import CoordinatorStub
from tensorway.protos.streams.grpc_channels import call_metadata, open_channel

_DEVICES = tuple(Device(f"cpu:{number}", DEFAULT_REGISTERS) for number in range(8))


async def fake_agent(coordinator: Address, name: str, onboarded: asyncio.Future[None]) -> None:
    access = Credentials.load()
    async with open_channel(coordinator, access, grpc.aio) as channel:
        stub, metadata = CoordinatorStub(channel), call_metadata(access)
        request = pb.OnboardNodeAgentRequest(
            node=encode_node(Node(name, _DEVICES)), incarnation=secrets.randbits(64)
        )
        told = await stub.OnboardNodeAgent(request, metadata=metadata, timeout=60)
        onboarded.set_result(None)
        stream, deadlines = stub.Link(metadata=metadata), Deadlines(told.deadline)
        beat = pb.Upstream(link=told.link, reports=[pb.Report(heartbeat=pb.Heartbeat())])
        while True:
            await stream.write(beat)
            # Wait for the echo as long as a real agent would.
            async with asyncio.timeout(deadlines.silence):
                if await stream.read() is grpc.aio.EOF:
                    return
            await asyncio.sleep(deadlines.heartbeat)


async def run_agents(coordinator: Address, prefix: str, count: int) -> None:
    onboarded = [asyncio.get_running_loop().create_future() for _ in range(count)]
    tasks = [
        asyncio.create_task(fake_agent(coordinator, f"{prefix}-{number}", future))
        for number, future in enumerate(onboarded)
    ]
    await asyncio.wait(onboarded, timeout=60)
    print("onboarded", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    print(sum(task.done() for task in tasks), flush=True)
    # Closing so many streams cleanly would take longer than the whole run.
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(run_agents(Address.parse(sys.argv[1]), sys.argv[2], int(sys.argv[3])))
