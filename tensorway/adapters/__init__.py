"""For two sides whose models differ: other names, fused buffers, padding.

Every helper gives views, never copies, of NumPy, torch or CuPy data.
"""

from tensorway.adapters.fusing import fused, fused_qkv, padded, split, stacked
from tensorway.adapters.renaming import rename

__all__ = ["fused", "fused_qkv", "padded", "rename", "split", "stacked"]
