"""Lists a torch module's tensors, and makes FSDP2 modules use the values that a copy wrote.

`collect` calls `tensors_of_module`, and `MappedMemory` keeps a `GatheredCopies`. Both rely on
private attributes of torch, which differ between its releases.
"""

import re
import sys
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from tensorway.client.pytorch.tensors import is_dtensor, unwrapped
from tensorway.core.errors import InputError

# What torch.compile and activation checkpointing add to the names of the modules inside them.
WRAPPER_NAMES = "_orig_mod", "_checkpoint_wrapped_module"
_WRAPPERS = re.compile(rf"(?<![^.])({'|'.join(WRAPPER_NAMES)})\.")


def without_wrappers(module: Any) -> Any:
    """Return the module inside any outer torch.compile and data-parallel wrappers."""
    data_parallel = torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel
    while isinstance(module, data_parallel) or "_orig_mod" in module._modules:
        module = module.module if isinstance(module, data_parallel) else module._orig_mod
    return module


def tensors_of_module(module: Any) -> dict[str, Any]:
    """Return the module's own parameters and persistent buffers, not copies of them.

    The names leave out what torch.compile, activation checkpointing and an outer data-parallel
    wrapper add.
    """
    module = without_wrappers(module)
    if hasattr(module, "_fsdp_wrapped_module"):
        raise InputError(
            "FullyShardedDataParallel gives only copies of its parameters: use fully_shard"
        )
    return {
        _WRAPPERS.sub("", name) if "_orig_mod" in name or "_wrapped" in name else name: tensor
        for name, tensor in module.state_dict(keep_vars=True).items()
        if isinstance(tensor, torch.Tensor) and not name.endswith("_extra_state")
    }


class GatheredCopies:
    """The FSDP2 parameter groups that own some of the given tensors.

    After a forward pass with no backward pass, FSDP2 can keep its gathered parameters and compute
    from those, so it would not see new values in its shards. `drop` makes it gather again. The
    groups are found by comparing storages, because a DTensor has no reference to its module.
    """

    def __init__(self, tensors: Sequence[Any]) -> None:
        storages = {_storage_of(tensor) for tensor in tensors}
        self._groups = weakref.WeakSet(
            group
            for group in _fsdp_groups()
            if any(_storage_of(each.sharded_param) in storages for each in group.fsdp_params)
        )
        if torch.__version__ < "2.10" and _would_be_left_behind(tensors, self._groups):
            warnings.warn(
                "before torch 2.10, FSDP2 moves uneven shards at its first forward, and these "
                "tensors will not follow: attach the module or a function, or run a forward first",
                stacklevel=2,
            )

    def __bool__(self) -> bool:
        return bool(self._groups)

    def drop(self) -> None:
        for group in list(self._groups):
            if not group.is_sharded:
                group.reshard()


def _would_be_left_behind(tensors: Sequence[Any], groups: Iterable[Any]) -> bool:
    """Return whether FSDP2 is yet to move an uneven shard without moving our tensor with it.

    That happens to a state dict's tensors, which share the parameters' memory but are other
    objects.
    """
    given = {id(tensor): _storage_of(tensor) for tensor in tensors}
    storages = set(given.values())
    return any(
        0 < local.numel() < each.padded_sharded_param_size.numel()
        and id(local) not in given
        and _storage_of(local) in storages
        for group in groups
        if not getattr(group, "_reset_sharded_params", True)
        for each in group.fsdp_params
        for local in [each.sharded_param._local_tensor]
    )


def _fsdp_groups() -> Iterator[Any]:
    registry = sys.modules.get("torch.distributed._composable_state")
    for module in list(getattr(registry, "_module_state_mapping", ())):
        if hasattr(module, "_get_fsdp_state"):
            state = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None)
            yield from filter(None, [state._fsdp_param_group] if groups is None else groups)


def _storage_of(tensor: Any) -> int | None:
    try:
        plain = unwrapped(tensor._local_tensor if is_dtensor(tensor) else tensor)
    except InputError:
        return None
    return int(plain.untyped_storage()._cdata)
