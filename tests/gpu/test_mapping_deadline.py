"""The agent's deadline for a worker that answers pings, but never finishes unmapping."""

import asyncio

from tensorway.core.deadlines import Deadlines
from tensorway.core.errors import TensorwayError
from tensorway.nodeagent.workers.mappings import Mappings
from tensorway.protos.worker_pb2 import ToWorker


async def unmap_in_a_hung_driver():
    hung, reasons = asyncio.get_running_loop().create_future(), []

    async def ask(message, _):
        if message.HasField("unmap"):
            await hung

    mappings = Mappings(ask, reasons.append, Deadlines(10))
    assert await mappings.map(ToWorker.Map(memory=1), range(100)) is None
    for _ in range(1000):
        mappings.count_heartbeat()
    unmapping, heartbeats = asyncio.create_task(mappings.unmap(1)), 0
    await asyncio.sleep(0.01)
    while not reasons:
        mappings.count_heartbeat()
        heartbeats += 1
    assert heartbeats == (3 * 10 + 100 * 0.01) / 0.25 + 1
    hung.set_exception(TensorwayError("its socket has closed"))
    await asyncio.sleep(0.01)
    assert not unmapping.done()
    mappings.process_exited()
    await asyncio.wait_for(unmapping, 10)


def test_a_worker_that_does_not_unmap_is_killed_and_its_exit_is_awaited():
    asyncio.run(unmap_in_a_hung_driver())
