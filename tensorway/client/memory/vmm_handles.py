"""Passes the handles of a rank's VMM allocations to the agent, before an attach or a remap.

Each handle is a file descriptor, and torch makes an allocation for every 20 MiB. So they are
exported a batch at a time, and this process keeps none open.
"""

import contextlib
import os
from collections.abc import Sequence

from tensorway.client.rpc.calls import DEFAULT_TIMEOUT
from tensorway.client.rpc.connection import AgentConnection
from tensorway.core.errors import InputError
from tensorway.core.limits import DESCRIPTOR_BATCH
from tensorway.memory.cuda import NotExportable, export_descriptor
from tensorway.protos import local_pb2 as pb


def pass_handles(
    connection: AgentConnection, attachment: int, addresses: Sequence[int]
) -> str | None:
    """Pass the allocations at `addresses`. If that cannot be done, return the reason."""
    try:
        for start in range(0, len(addresses), DESCRIPTOR_BATCH):
            batch = pb.Handles(attachment=attachment, already_passed=start)
            _pass_batch(connection, batch, addresses[start : start + DESCRIPTOR_BATCH])
    except BaseException as error:
        # The descriptors that the agent has would keep the memory from being freed.
        connection.send(pb.ToAgent(handles=pb.Handles(attachment=attachment, already_passed=0)))
        if isinstance(error, InputError | NotExportable):
            return str(error)
        raise
    return None


def _pass_batch(connection: AgentConnection, batch: pb.Handles, addresses: Sequence[int]) -> None:
    fds: list[int] = []
    with contextlib.ExitStack() as opened:
        for address in addresses:
            fds.append(export_descriptor(address))
            opened.callback(os.close, fds[-1])
        call = connection.call(pb.ToAgent(handles=batch), fds)
    call.reply(DEFAULT_TIMEOUT, "passing GPU memory")
