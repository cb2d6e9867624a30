"""The process set-up that the coordinator and the agent share: signals, limits and event loop."""

import asyncio
import contextlib
import resource
import signal
import sys
from collections.abc import Callable, Coroutine

# By default a busy thread keeps the GIL for 5 ms at a time, which would delay every message.
_SWITCH_SECONDS = 0.0005


def run_daemon(serve: Callable[[asyncio.Event], Coroutine[None, None, None]]) -> None:
    """Run `serve` until it returns. SIGTERM and SIGINT set the event that it is given."""

    async def main() -> None:
        stopping = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        await serve(stopping)

    sys.setswitchinterval(_SWITCH_SECONDS)
    # Each shared buffer and each connection takes a file descriptor.
    allow_most_descriptors()
    # RDMA pins the memory that NCCL registers, and workers inherit this limit.
    _raise_to_hard_limit(resource.RLIMIT_MEMLOCK)
    asyncio.run(main())


def allow_most_descriptors() -> None:
    _raise_to_hard_limit(resource.RLIMIT_NOFILE)


def _raise_to_hard_limit(kind: int) -> None:
    _, most = resource.getrlimit(kind)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(kind, (most, most))
