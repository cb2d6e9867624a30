"""SIGTERM and SIGHUP unwind a command as Ctrl-C does."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupts:
    """Outside `allowed`, a signal is only noted: an import would garble or swallow an exception."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._allowed = False
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        with suppress(ValueError):  # only the main thread has handlers
            for number in _SIGNALS:
                # Under nohup a hang-up stays ignored.
                if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                    self._before[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """Inside, a signal raises KeyboardInterrupt. So does one that came before."""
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
