"""The sampler of NVIDIA GPUs. It uses only NVML, so it creates no CUDA context."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import pynvml

from tensorway.core.errors import TensorwayError
from tensorway.telemetry.sampling.sampler import Rates, Sample

_KIB = 1024
_ALL_LINKS = 0xFFFF_FFFF


def _pcie(direction: int) -> Callable[[Any], float]:
    return lambda gpu: pynvml.nvmlDeviceGetPcieThroughput(gpu, direction) * _KIB


def _memory_used(gpu: Any) -> float:
    """Returns the figure that nvidia-smi shows.

    It uses version 2 of the call, because version 1 also counts the memory that the driver
    reserves.
    """
    return float(pynvml.nvmlDeviceGetMemoryInfo(gpu, pynvml.nvmlMemory_v2).used)


_GAUGES: dict[str, Callable[[Any], float]] = {
    "gpu_busy_ratio": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
    "gpu_memory_used_bytes": _memory_used,
    "gpu_power_watts": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "gpu_pcie_sent_bytes_per_second": _pcie(pynvml.NVML_PCIE_UTIL_TX_BYTES),
    "gpu_pcie_received_bytes_per_second": _pcie(pynvml.NVML_PCIE_UTIL_RX_BYTES),
}
_NVLINK_FIELDS = {
    "gpu_nvlink_sent_bytes_per_second": pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX,
    "gpu_nvlink_received_bytes_per_second": pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX,
}


class GpuSampler:
    """Numbers GPUs as nvidia-smi does, and leaves out the readings that a GPU does not support."""

    def __init__(self) -> None:
        pynvml.nvmlInit()
        self._gpus = {}
        for index in range(pynvml.nvmlDeviceGetCount()):
            # A container may be denied access to some of the GPUs.
            with contextlib.suppress(pynvml.NVMLError):
                self._gpus[str(index)] = pynvml.nvmlDeviceGetHandleByIndex(index)
        self._rates = Rates()

    def sample(self) -> list[Sample]:
        samples = [*self._rates.per_second(self._nvlink_totals()), *self._gauges()]
        if not samples:
            raise TensorwayError(f"NVML gives no reading for any of {len(self._gpus)} GPUs")
        return samples

    def _gauges(self) -> Iterator[Sample]:
        for index, gpu in self._gpus.items():
            for name, read in _GAUGES.items():
                with contextlib.suppress(pynvml.NVMLError):
                    yield Sample(name, {"gpu": index}, read(gpu))

    def _nvlink_totals(self) -> Iterator[Sample]:
        wanted = [(field, _ALL_LINKS) for field in _NVLINK_FIELDS.values()]
        for index, gpu in self._gpus.items():
            with contextlib.suppress(pynvml.NVMLError):
                fields = pynvml.nvmlDeviceGetFieldValues(gpu, wanted)
                for name, field in zip(_NVLINK_FIELDS, fields, strict=True):
                    if field.nvmlReturn == pynvml.NVML_SUCCESS:
                        yield Sample(name, {"gpu": index}, field.value.ullVal * _KIB)
