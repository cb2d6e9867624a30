"""Describes a peft model, either with its adapters merged into the weights or as one adapter.

peft's own code does the merging and chooses the names, so every method that it can merge works.
The model itself is never changed: merging and unmerging it would round its base weights each time.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from tensorway.client.pytorch.modules import WRAPPER_NAMES, tensors_of_module, without_wrappers
from tensorway.core.errors import InputError, listed

_MERGEABLE = torch.float64, torch.float32, torch.bfloat16, torch.float16


def peft_merged(model: Any) -> Callable[[], dict[str, Any]]:
    """Return the base model's tensors with the active adapters merged in, for `Client.attach`.

    The adapted weights are computed anew as each `write` ends, and the others are the model's own.
    The result can only be a source.
    """
    model = _peft_model(model)
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not any(_peft_layers(base, "")):
        raise InputError("this peft model has no layers to merge: send it with peft_adapter")
    return lambda: _merged_tensors(base, "")


def peft_adapter(model: Any, adapter_name: str | None = None) -> Callable[[], dict[str, Any]]:
    """Return one adapter's own tensors under their names in its saved file, for `Client.attach`.

    `adapter_name` defaults to the active adapter. The result can be a source or a destination.
    """
    from peft import get_peft_model_state_dict

    model = _peft_model(model)
    if adapter_name is None:
        active = model.active_adapters
        if len(active := active() if callable(active) else active) != 1:
            raise InputError(f"name one of the active adapters: {listed(active)}")
        adapter_name = active[0]
    if adapter_name not in model.peft_config:
        raise InputError(f"there is no adapter {adapter_name!r}, only {listed(model.peft_config)}")
    # peft would gather DTensors, so it is shown stand-ins, and only its choice of names is kept.
    stand_ins = {
        name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        for name, tensor in tensors_of_module(model).items()
    }
    name_of = {id(stand_in): name for name, stand_in in stand_ins.items()}
    saved = get_peft_model_state_dict(
        model, dict(stand_ins), adapter_name, save_embedding_layers=False
    )
    if computed := [name for name, tensor in saved.items() if id(tensor) not in name_of]:
        raise InputError(f"peft computes {listed(computed)} when it saves: attach the model itself")
    own_names = {name: name_of[id(tensor)] for name, tensor in saved.items()}

    def read() -> dict[str, Any]:
        tensors = tensors_of_module(model)
        return {name: tensors[own] for name, own in own_names.items() if own in tensors}

    return read


def _peft_model(model: Any) -> Any:
    if isinstance(model, torch.nn.Module):
        model = without_wrappers(model)
    if not hasattr(model, "peft_config"):
        raise InputError(f"a {type(model).__name__} is not a peft model")
    return model


def _peft_layers(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Find the outermost modules that peft put in place of the model's, with their prefixes."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
        yield prefix, module
        return
    for name, child in module._modules.items():
        if child is not None:
            yield from _peft_layers(child, prefix if name in WRAPPER_NAMES else f"{prefix}{name}.")


def _merged_tensors(module: Any, prefix: str) -> dict[str, Any]:
    # List them first, because that makes FSDP2 put its shards back in the modules.
    own = {prefix + name: tensor for name, tensor in tensors_of_module(module).items()}
    layers = dict(_peft_layers(module, prefix))
    replaced = tuple(layers)
    tensors = {name: tensor for name, tensor in own.items() if not name.startswith(replaced)}
    for path, layer in layers.items():
        tensors |= _merged_tensors(_plain_layer(layer, path.rstrip(".")), path)
    return tensors


def _plain_layer(layer: Any, path: str) -> Any:
    """Return a module that computes what `layer` does, with one fewer of peft's wrappers."""
    from peft.utils.other import ModulesToSaveWrapper

    if isinstance(layer, ModulesToSaveWrapper):
        active = [name for name in layer.active_adapters if name in layer.modules_to_save]
        is_on = active and not layer.disable_adapters
        return layer.modules_to_save[active[0]] if is_on else layer.original_module
    twin = _twin_of(getattr(layer, "token_adapter", layer), path)
    try:
        with torch.no_grad():
            if twin.disable_adapters and twin.merged:
                twin.unmerge()
            elif not (twin.disable_adapters or twin.merged):
                twin.merge()
    except NotImplementedError as error:
        raise InputError(f"peft cannot merge {path!r} ({error}): use peft_adapter") from None
    return twin.base_layer


def _twin_of(layer: Any, path: str) -> Any:
    """Return a copy of the layer that can be merged: it has its own base weights and lists.

    `copy.deepcopy` would also copy hooks, and with them FSDP2's process groups.
    """
    twin = object.__new__(type(layer))
    vars(twin).update(
        (key, value.copy() if isinstance(value, dict | list) else value)
        for key, value in vars(layer).items()
    )
    if "base_layer" in layer._modules:
        twin.base_layer = _twin_of(layer.base_layer, path)
        return twin
    twin._state_dict_pre_hooks.clear()
    twin._modules.update((name, _twin_of(child, path)) for name, child in layer.named_children())
    for name, parameter in layer.named_parameters(recurse=False):
        if parameter.dtype not in _MERGEABLE or hasattr(parameter, "quant_state"):
            raise InputError(
                f"{path!r} is quantised, so an adapter cannot be merged into it: use peft_adapter"
            )
        twin._parameters[name] = torch.nn.Parameter(parameter.detach().clone(), False)
    return twin
