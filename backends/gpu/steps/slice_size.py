"""Chooses the size of a slice, which is the most that one run moves before another may go.

Each GPU has a sizer for its local copies, and each GPU pair has one for its NCCL batches.
"""

import time

_FIRST = 8 << 20
SMALLEST_BETWEEN_GPUS = 1 << 20
# A GPU copies this much in well under a millisecond. If it takes longer, another process such as a
# trainer is using the GPU, and smaller slices would only wait for it more often.
SMALLEST_ON_A_GPU = 64 << 20
_LARGEST = 1 << 30
_TOO_SHORT = 0.001
_TOO_LONG = 0.004


class SliceSizer:
    """Adjusts `size` so that a slice takes a few milliseconds, whatever the link's speed."""

    def __init__(self, smallest: int = SMALLEST_BETWEEN_GPUS) -> None:
        self._smallest, self.size = smallest, max(_FIRST, smallest)
        self._last_ended = 0.0

    def observe(self, size: int, issued_at: float) -> None:
        """Takes note of a slice that has just ended.

        Its time counts from when it was queued or when the slice before it ended, whichever was
        later.
        """
        now = time.monotonic()
        seconds, self._last_ended = now - max(issued_at, self._last_ended), now
        if seconds < _TOO_SHORT and 2 * size > self.size:
            self.size = min(2 * self.size, _LARGEST)
        elif seconds > _TOO_LONG:
            self.size = max(self.size // 2, self._smallest)
