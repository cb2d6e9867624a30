"""Makes SIGTERM and SIGHUP raise KeyboardInterrupt, so that a command cleans up as after Ctrl-C."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupts:
    """Handles the three signals while it is entered.

    Outside `allowed`, a signal is only noted in `received`. That protects imports, which can
    swallow an exception or turn it into another.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._allowed = False
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        with suppress(ValueError):  # Only the main thread may set handlers.
            for number in _SIGNALS:
                # nohup makes the process ignore SIGHUP, and it must go on ignoring it.
                if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                    self._previous_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """Lets a signal raise KeyboardInterrupt inside the block.

        An earlier one raises on entry.
        """
        try:
            self._allowed = True
            if self.received:
                raise KeyboardInterrupt
            yield
        except Exception:
            # A C extension that is interrupted as it loads raises ImportError instead.
            if self.received:
                raise KeyboardInterrupt from None
            raise
        finally:
            self._allowed = False

    def _handle(self, number: int, _frame: object) -> None:
        self.received = number
        if self._allowed:
            raise KeyboardInterrupt
