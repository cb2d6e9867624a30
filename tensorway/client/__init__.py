"""What runs inside the user's processes: `Client`, `TensorSet` and `Transfer`.

It talks to the local agent through `rpc`, and shares the user's arrays through `memory`. It must
load no torch, CuPy or gRPC until it needs one, and imports nothing of the daemons.
"""

from tensorway.client.client import Client, connect
from tensorway.client.selection import Selection
from tensorway.client.tensor_set import TensorSet
from tensorway.client.transfer import CopyResult, Transfer

__all__ = ["Client", "CopyResult", "Selection", "TensorSet", "Transfer", "connect"]
