"""For two sides whose models differ, in their names, fused buffers or padding.

Adapters describe tensors to the client, and import nothing of the daemons.
"""

from tensorway.adapters.fusing import fused, fused_qkv, padded, split, stacked
from tensorway.adapters.renaming import rename

__all__ = ["fused", "fused_qkv", "padded", "rename", "split", "stacked"]
