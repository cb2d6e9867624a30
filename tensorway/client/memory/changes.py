"""Finds out cheaply whether the user's tensors have changed since they were last read.

`Attachment` asks at every write and pull, and describing a large model anew would take seconds.
Its classes may report a change where there was none, but must never miss one. They keep the
tensors alive, so drop them before the user frees any.
"""

import operator
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorway.client.memory.collect import module_or_mapping, named_tensors
from tensorway.client.view import is_cupy, is_torch
from tensorway.core.tensors.quantized import Quantized, QuantizedShard
from tensorway.core.tensors.shard import Shard

if TYPE_CHECKING:
    from tensorway.client.pytorch.changes import ModuleOutline


@dataclass(frozen=True)
class ViewsOf:
    """A function for `attach` that cuts the tensors of `source` into views.

    Making many views is slow, so a reader calls `cut` again only if those tensors have changed.
    `cut` must therefore never copy.
    """

    source: Any
    cut: Callable[[Mapping[str, Any]], Mapping[str, Any]]

    def __call__(self) -> Mapping[str, Any]:
        return self.cut(named_tensors(self.source))


class TensorReader:
    """Reads the `tensors` argument of `attach`. It lists a module anew only if that has changed."""

    def __init__(self, source: Any) -> None:
        self._source: Any = dict(source) if isinstance(source, Mapping) else source
        self.is_mapping = isinstance(source, Mapping)
        self._outline: ModuleOutline | None = None
        self._inner = TensorReader(source.source) if isinstance(source, ViewsOf) else None
        self._views: tuple[Fingerprint, Mapping[str, Any]] | None = None

    def read(self) -> Mapping[str, Any]:
        if self._inner is not None:
            tensors = self._inner.read()
            if self._views is None or not self._views[0].matches(tensors):
                self._views = Fingerprint(tensors), self._source.cut(tensors)
            return self._views[1]
        source, outline = module_or_mapping(self._source), self._outline
        if isinstance(source, Mapping):
            return dict(source)  # a function may go on to change the mapping that it returned
        if outline is not None and outline.module is source:
            if outline.tensors is None:
                return named_tensors(source)
            if outline.is_current():
                return outline.tensors
        from tensorway.client.pytorch.changes import ModuleOutline

        self._outline = outline = ModuleOutline(source)
        return named_tensors(source) if outline.tensors is None else outline.tensors

    def forget(self) -> None:
        self._outline = self._views = None
        if self._inner is not None:
            self._inner.forget()


class Fingerprint:
    """Tests that the same objects stand under the same names, with the same memory and layout."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._tensors = tensors
        self._others, self._dense = list(tensors.values()), None
        if "torch" in sys.modules:
            from tensorway.client.pytorch.changes import DenseTensors, is_dense

            dense = [is_torch(tensor) and is_dense(tensor) for tensor in self._others]
            pairs = list(zip(self._others, dense, strict=True))
            self._dense = DenseTensors([tensor for tensor, is_it in pairs if is_it])
            self._others = [tensor for tensor, is_it in pairs if not is_it]
        self._values = list(map(_value_of, self._others))

    def matches(self, tensors: Mapping[str, Any]) -> bool:
        return (
            list(tensors) == list(self._tensors)
            and all(map(operator.is_, tensors.values(), self._tensors.values()))
            and (self._dense is None or self._dense.are_unchanged())
            and all(map(operator.eq, map(_value_of, self._others), self._values))
        )


def _value_of(tensor: Any) -> object:
    """Return what can change while `tensor` stays the same object.

    Whatever cannot be compared cheaply gives a new `object()`, which equals nothing.
    """
    if isinstance(tensor, Quantized):
        return _value_of(tensor.codes), _value_of(tensor.scales)
    if isinstance(tensor, QuantizedShard):
        return _value_of(tensor.data), _value_of(tensor.scales)
    if isinstance(tensor, Shard):
        return _value_of(tensor.data)
    if isinstance(tensor, np.ndarray):
        return tensor.shape, tensor.strides, tensor.dtype, tensor.flags.writeable
    if isinstance(tensor, list | tuple):
        return [(each, _value_of(each)) if isinstance(each, Shard) else object() for each in tensor]
    if is_torch(tensor):
        from tensorway.client.pytorch.changes import fingerprint_of

        return fingerprint_of(tensor)
    if is_cupy(tensor):
        return tensor.shape, tensor.strides, tensor.dtype
    return dict(getattr(tensor, "__cuda_array_interface__", {}))
