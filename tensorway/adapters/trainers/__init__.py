"""Describes the models of peft, transformers and Megatron-core under the names of a checkpoint.

Each helper returns a function for `Client.attach`, so the set notices when tensors are replaced.
This package imports torch, and each helper imports its own library only when it is called.
"""

from tensorway.adapters.trainers.checkpoint import checkpoint_names
from tensorway.adapters.trainers.lora import peft_adapter, peft_merged
from tensorway.adapters.trainers.megatron import megatron_as_hf

__all__ = ["checkpoint_names", "megatron_as_hf", "peft_adapter", "peft_merged"]
