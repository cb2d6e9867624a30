"""What runs inside the user's processes."""

from tensorway.client.client import Client, connect
from tensorway.client.selection import Selection
from tensorway.client.tensor_set import TensorSet
from tensorway.client.transfer import CopyResult, Transfer

__all__ = ["Client", "CopyResult", "Selection", "TensorSet", "Transfer", "connect"]
