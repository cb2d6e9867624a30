"""Launches NCCL groups so that the GPU starts them in the order in which they were posted.

NCCL requires that of a GPU with several communicators. From version 2.26 it sees to it itself,
given NCCL_LAUNCH_ORDER_IMPLICIT, and lets the kernels overlap. With an older version each group's
stream must wait until the group before it has ended.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from tensorway.backends.gpu.device.gpu import CudaDevice, CudaStream
from tensorway.backends.gpu.nccl.communicator import Communicator, load_nccl
from tensorway.memory.cuda_driver import call

_IMPLICIT_ORDER_SINCE = 22600


class GroupLauncher:
    def __init__(self, gpu: CudaDevice) -> None:
        self._gpu = gpu
        self._is_order_implicit = load_nccl().get_version() >= _IMPLICIT_ORDER_SINCE
        self._last_event: Any = None

    def launch(
        self, communicator: Communicator, buffers: Sequence[tuple[int, int]], stream: CudaStream
    ) -> Iterator[None]:
        """Yields until the group is on the stream. No other group may be posted meanwhile."""
        if self._last_event is not None:
            call("cuStreamWaitEvent", stream.handle, self._last_event, 0)
        communicator.post(buffers, stream.address)
        while not communicator.is_idle():
            yield
        if not self._is_order_implicit:
            if self._last_event is not None:
                self._gpu.return_events([self._last_event])
            self._last_event = self._gpu.record(stream)
