"""Tests, as cheaply as possible, that a torch module and its tensors have not changed.

`memory.changes` uses it at every write and pull. On a large model the loops here are nearly all of
the time that those take, so they are written for speed.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch

from tensorway.client.pytorch.modules import tensors_of_module
from tensorway.client.pytorch.tensors import is_dtensor

_TABLES = "_parameters", "_buffers", "_modules"
_LISTING_METHODS = "state_dict", "_save_to_state_dict"
_ABSENT = object()


class ModuleOutline:
    """Everything that decides which tensors a module's `state_dict` lists, and those `tensors`.

    If a hook or an overridden method has a say in it, nothing can be known without calling
    `state_dict`, and `tensors` is None.
    """

    def __init__(self, module: Any) -> None:
        self.module = module
        self.tensors: dict[str, Any] | None = None
        self._records: list[tuple[Any, type, int, set[str], list[tuple[str, str, Any]]]] = []
        self._classes: set[type] = set()
        for each in module.modules():
            state = vars(each)
            if not all(isinstance(state.get(table), dict) for table in _TABLES):
                return  # a TorchScript module
            unlisted = set(state["_non_persistent_buffers_set"])
            entries = [
                (table, name, value)
                for table in _TABLES
                for name, value in state[table].items()
                if table != "_buffers" or name not in unlisted
            ]
            size = sum(len(state[table]) for table in _TABLES)
            self._records.append((each, type(each), size, unlisted, entries))
            self._classes.add(type(each))
        if self.is_current():
            self.tensors = tensors_of_module(module)
        else:
            self._records.clear()

    def is_current(self) -> bool:
        if not all(map(_lists_as_torch_does, self._classes)):
            return False
        for module, kind, size, unlisted, entries in self._records:
            state = module.__dict__
            buffers = state["_buffers"]
            if (
                type(module) is not kind
                or state["_state_dict_hooks"]
                or state["_state_dict_pre_hooks"]
                or "state_dict" in state
                or "_save_to_state_dict" in state
                or len(state["_parameters"]) + len(buffers) + len(state["_modules"]) != size
                or (buffers and state["_non_persistent_buffers_set"] != unlisted)
            ):
                return False
            for table, name, value in entries:
                if state[table].get(name, _ABSENT) is not value:
                    return False
        return True


def _lists_as_torch_does(kind: type) -> bool:
    return all(getattr(kind, name) is getattr(torch.nn.Module, name) for name in _LISTING_METHODS)


def is_dense(tensor: Any) -> bool:
    """Return whether its address, shape and dtype say everything about this tensor's memory."""
    return not _is_wrapper(tensor) and tensor.is_contiguous() and not tensor.is_complex()


class DenseTensors:
    """The addresses, shapes and dtypes of tensors for which `is_dense` is true."""

    def __init__(self, tensors: list[Any]) -> None:
        self._tensors = tensors
        self._values = list(self._current_values())

    def are_unchanged(self) -> bool:
        try:
            return all(map(operator.eq, self._current_values(), self._values))
        except RuntimeError:  # one has been swapped for a tensor that has no address
            return False

    def _current_values(self) -> Iterator[object]:
        return zip(
            map(torch.Tensor.data_ptr, self._tensors),
            map(operator.attrgetter("shape", "dtype"), self._tensors),
            map(torch.Tensor.is_contiguous, self._tensors),
            strict=True,
        )


def fingerprint_of(tensor: Any) -> object:
    """Return a cheap value that stays equal while any tensor keeps its memory and layout."""
    if is_dtensor(tensor):
        spec, local = tensor._spec, tensor._local_tensor
        return spec.mesh, spec.placements, spec.shape, id(local), fingerprint_of(local)
    if _is_wrapper(tensor):
        return object()
    lazy = tensor.is_conj(), tensor.is_neg()
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, lazy


def _is_wrapper(tensor: Any) -> bool:
    return hasattr(tensor, "__tensor_flatten__") or tensor.layout is not torch.strided
