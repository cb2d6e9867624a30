"""Copy sharded tensors between groups of processes that shard them differently.

Start with `connect`, which returns a `Client`. `Client.attach` shares this process's tensors as one
rank of a named set. `TensorSet.pull` and `Client.copy` then copy between sets. `LocalCluster`,
`RayCluster` and `TorchrunCluster` start the daemons that do the work.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tensorway.core.errors import CancelledError, InputError, TensorwayError, WaitTimeoutError

if TYPE_CHECKING:
    from tensorway.client import (
        Client,
        CopyResult,
        Selection,
        TensorSet,
        Transfer,
        TransferWarning,
        connect,
    )
    from tensorway.core.cluster.registers import RegisterSet
    from tensorway.core.plans.problem import Hints
    from tensorway.core.tensors.quantized import Quantized
    from tensorway.core.tensors.shard import Shard
    from tensorway.launch.local import LocalCluster
    from tensorway.launch.ray import RayCluster
    from tensorway.launch.torchrun import TorchrunCluster

__all__ = [
    "CancelledError",
    "Client",
    "CopyResult",
    "Hints",
    "InputError",
    "LocalCluster",
    "Quantized",
    "RayCluster",
    "RegisterSet",
    "Selection",
    "Shard",
    "TensorSet",
    "TensorwayError",
    "TorchrunCluster",
    "Transfer",
    "TransferWarning",
    "WaitTimeoutError",
    "connect",
]

# Each public name is imported on first use, which keeps `import tensorway` fast. A name that is not
# listed here comes from `tensorway.client`.
_MODULE_OF = {
    "Hints": "core.plans.problem",
    "LocalCluster": "launch.local",
    "Quantized": "core.tensors.quantized",
    "RayCluster": "launch.ray",
    "RegisterSet": "core.cluster.registers",
    "Shard": "core.tensors.shard",
    "TorchrunCluster": "launch.torchrun",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'tensorway' has no attribute {name!r}")
    value = getattr(importlib.import_module(f"tensorway.{_MODULE_OF.get(name, 'client')}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__
