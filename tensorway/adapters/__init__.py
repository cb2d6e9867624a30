"""Helpers for two sides whose models differ in their names, fused buffers or padding.

They return views for `Client.attach`, and never copy. `Receiver` updates an inference engine's
weights, and `vllm` and `trl` plug it into those libraries. `trainers` describes the models of
peft, transformers and Megatron-core. Adapters build on the client, and import none of the daemons.
"""

from tensorway.adapters.fusing import fused, fused_qkv, padded, split, stacked
from tensorway.adapters.receiver import Receiver
from tensorway.adapters.renaming import rename

__all__ = ["Receiver", "fused", "fused_qkv", "padded", "rename", "split", "stacked"]
