"""What the coordinator and the agent both do as processes."""

import asyncio
import contextlib
import resource
import signal
import sys
from collections.abc import Callable, Coroutine

# A busy thread otherwise keeps the GIL for 5 ms at a time, and every message waits that long.
_SWITCH_SECONDS = 0.0005


def run_daemon(serve: Callable[[asyncio.Event], Coroutine[None, None, None]]) -> None:
    """Run `serve`, whose event is set by SIGTERM or SIGINT."""

    async def main() -> None:
        stopping = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        await serve(stopping)

    sys.setswitchinterval(_SWITCH_SECONDS)
    allow_most_descriptors()  # every shared buffer and every connection is one
    asyncio.run(main())


def allow_most_descriptors() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
