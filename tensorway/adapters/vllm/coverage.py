"""Finds the parameters of a vLLM model that an update would not fill completely.

vLLM's own check misses a fused weight that lacks one of its parts, and misses everything if the
model was started with dummy weights. This one counts the bytes that are written to each parameter.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# A quantised model also has scales and indices that a checkpoint may rightly leave out.
_ALWAYS_IN_QUANTISED = ("weight", "weight_packed", "weight_scale_inv")


class Coverage(TorchDispatchMode):
    """Inside its `with` block, it counts whatever torch writes to a tensor.

    That finds the constants that a loader adds, such as the zeros for a bias that Whisper's keys
    lack, which are not in vLLM's load plan.
    """

    def __init__(self, model: Any, quantised: bool, exempt: Iterable[str]) -> None:
        super().__init__()
        exempt = list(exempt)
        # The size of each region that was written, so that writing one again adds nothing.
        self._written: dict[Any, dict[object, int]] = defaultdict(dict)
        self._required: Counter[Any] = Counter()
        # Everything is counted by storage, because loaders write through views.
        self._storages: dict[str, Any] = {}
        for name, parameter in model.named_parameters():
            is_optional = quantised and not name.endswith(_ALWAYS_IN_QUANTISED)
            if not is_optional and not any(fnmatchcase(name, glob) for glob in exempt):
                storage = self._storages[name] = parameter.untyped_storage()
                layer = model.get_submodule(name.rpartition(".")[0])
                self._required[storage] += _required_bytes(layer, parameter)

    def count(self, written: Any) -> None:
        if (storage := written.untyped_storage()) in self._required:
            start = written.storage_offset() * written.itemsize
            self._written[storage][start, written.nbytes] = written.nbytes

    def incomplete(self) -> list[str]:
        return [
            name
            for name, storage in self._storages.items()
            if sum(self._written[storage].values()) < self._required[storage]
        ]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # An operation in place returns the tensor that it wrote, unless it only changes a view.
        writes = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
        if writes and type(result) in (torch.Tensor, torch.nn.Parameter):
            self.count(result)
        return result


def _required_bytes(layer: Any, parameter: Any) -> int:
    if not parameter.ndim or not hasattr(parameter, "_ckpt"):  # vLLM derives those without `_ckpt`
        return 0
    if getattr(parameter, "fill_on_reload", False):  # it has padding, of a size that we cannot tell
        return 1
    if (indices := getattr(layer, "shard_indices", None)) is not None:  # a padded vocabulary
        return min(indices.num_org_elements, parameter.numel())
    return int(parameter.nbytes)
