"""One small page through NIXL over TCP, as an engine's connector reads it: with a notification."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.peers.nixl import TUNING

_WAIT = 60


@contextlib.contextmanager
def nixl_page_reads(size: int) -> Iterator[Callable[[int], list[float]]]:
    """Yields a function that reads a page some times, and returns the seconds of each read.

    Both ends poll, which is NIXL's quickest way. The source does so only during those reads.
    """
    ours, theirs = multiprocessing.Pipe()
    source = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs, size))
    source.start()
    try:
        agent, page = _agent("decode", size)
        ours.send(agent.get_agent_metadata())
        metadata, address = _receive(ours)
        agent.add_remote_agent(metadata)

        def read() -> float:
            page[...] = 0
            started = time.perf_counter()
            sides = [
                agent.get_xfer_descs([(at, size, 0)], "DRAM") for at in (page.ctypes.data, address)
            ]
            handle = agent.initialize_xfer("READ", *sides, "prefill", b"tag")
            agent.transfer(handle)
            while (
                agent.check_xfer_state(handle) == "PROC" and time.perf_counter() < started + _WAIT
            ):
                os.sched_yield()
            handle.release()
            seconds = time.perf_counter() - started
            if not (page == 7).all():
                raise AssertionError("NIXL did not deliver the page")
            return seconds

        def reads(count: int) -> list[float]:
            ours.send(True)
            _receive(ours)
            times = [read() for _ in range(count)]
            ours.send(False)
            return times

        yield reads
    finally:
        source.kill()
        source.join()


def _receive(pipe: Connection) -> Any:
    if not pipe.poll(_WAIT):
        raise TimeoutError("the other NIXL process does not answer")
    return pipe.recv()


def _agent(name: str, size: int) -> tuple[Any, np.ndarray]:
    os.environ.update(TUNING | {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"})
    from nixl_cu12 import nixl_agent, nixl_agent_config

    agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=False, backends=["UCX"]))
    page = np.full(size, 7, np.uint8)
    agent.register_memory([(page.ctypes.data, size, 0, "")], "DRAM")
    return agent, page


def _serve(pipe: Connection, size: int) -> None:
    agent, page = _agent("prefill", size)
    agent.add_remote_agent(_receive(pipe))
    pipe.send((agent.get_agent_metadata(), page.ctypes.data))
    while pipe.recv():
        pipe.send(True)
        while not pipe.poll():
            for _ in range(100):
                agent.get_new_notifs()
                os.sched_yield()
        pipe.recv()
