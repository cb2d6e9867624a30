"""Helpers for two sides whose models differ in their names, fused buffers or padding.

They return views for `Client.attach`, and never copy. The subpackage `vllm` plugs Tensorway into
vLLM. Adapters build on the client, and import nothing of the daemons.
"""

from tensorway.adapters.fusing import fused, fused_qkv, padded, split, stacked
from tensorway.adapters.renaming import rename

__all__ = ["fused", "fused_qkv", "padded", "rename", "split", "stacked"]
