"""How many bytes make a slice: the most that one run may move before another gets a turn."""

import time

_FIRST = 8 << 20
SMALLEST_ON_A_LINK = 1 << 20
# A GPU copies this in well under a millisecond. If it took longer, a trainer had the GPU, and
# smaller slices would only wait for it more often.
SMALLEST_ON_A_GPU = 64 << 20
_LARGEST = 1 << 30
_BRIEF = 0.001
_LONG = 0.004


class Pace:
    """Keeps a slice at a few milliseconds, on NVLink and on Ethernet alike."""

    def __init__(self, smallest: int = SMALLEST_ON_A_LINK) -> None:
        self._smallest, self.size = smallest, max(_FIRST, smallest)
        self._last_ended = 0.0

    def observe(self, size: int, issued_at: float) -> None:
        """A slice has just ended. It could not begin before the one ahead of it did."""
        now = time.monotonic()
        seconds, self._last_ended = now - max(issued_at, self._last_ended), now
        if seconds < _BRIEF and 2 * size > self.size:
            self.size = min(2 * self.size, _LARGEST)
        elif seconds > _LONG:
            self.size = max(self.size // 2, self._smallest)
