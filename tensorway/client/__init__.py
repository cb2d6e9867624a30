"""The library that runs inside the user's processes: `Client`, `TensorSet` and `Transfer`.

It talks to the node's agent through `rpc`, and shares the user's arrays through `memory`. `control`
is the command line's direct session with the coordinator. The package imports nothing of the
daemons, and must not load torch, CuPy or gRPC until it needs them.
"""

from tensorway.client.client import Client, connect
from tensorway.client.selection import Selection
from tensorway.client.tensor_set import TensorSet
from tensorway.client.transfer import CopyResult, Transfer, TransferWarning

__all__ = [
    "Client",
    "CopyResult",
    "Selection",
    "TensorSet",
    "Transfer",
    "TransferWarning",
    "connect",
]
