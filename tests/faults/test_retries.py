"""How an agent waits for a coordinator that is not there."""

import asyncio
import socket
import time

import pytest

from tensorway.core.system.address import LOOPBACK, Address
from tensorway.nodeagent import coordinator_link as link
from tensorway.nodeagent.config import AgentConfig

ATTEMPTS = 12


class EnoughError(Exception):
    pass


@pytest.mark.parametrize(("lost_for", "longest"), [(None, 1.0), (1, 0.25), (60, 1.0)])
def test_retries_back_off_once_no_pull_depends_on_them(monkeypatch, lost_for, longest):
    pauses, records = [], []

    async def pause(seconds):
        pauses.append(seconds)
        if len(pauses) == ATTEMPTS:
            raise EnoughError

    async def wait(address):
        waiting = link.CoordinatorLink(AgentConfig(address, "a"))
        if lost_for is not None:
            waiting.heard_at = time.monotonic() - lost_for
        await waiting.describe_node()

    monkeypatch.setattr(asyncio, "sleep", pause)
    monkeypatch.setattr(link, "record_failure", lambda *_, **told: records.append(told))
    with socket.socket() as deaf, pytest.raises(EnoughError):
        deaf.bind((LOOPBACK, 0))
        asyncio.run(asyncio.wait_for(wait(Address(*deaf.getsockname())), 60))
    assert pauses == sorted(pauses)
    assert (pauses[0], pauses[-1]) == (0.05, longest)
    assert [record["retry_count"] for record in records] == list(range(ATTEMPTS))
