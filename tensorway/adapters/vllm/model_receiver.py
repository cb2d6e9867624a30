"""`ModelReceiver`, which fills one worker's part of a vLLM model.

vLLM's load plan says which slice of each source tensor belongs in which parameter. This module
turns that plan into the targets of a `Receiver`. The weight-transfer engine and the loader use it.
"""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tensorway.adapters.receiver import Receiver
from tensorway.adapters.releases import importing
from tensorway.adapters.vllm.coverage import Coverage
from tensorway.adapters.vllm.protocol import place_in_replica, replica_name
from tensorway.adapters.vllm.quantized import QuantizedWeights
from tensorway.client import Client
from tensorway.core.errors import InputError, listed
from tensorway.core.tensors.dtypes import CASTABLE
from tensorway.core.tensors.shard import Shard

with importing("vllm"):
    from vllm.distributed.weight_transfer.base import ParamMeta
    from vllm.model_executor.model_loader.reload import direct, plan_loads

_CASTABLE = {getattr(torch, dtype.name) for dtype in CASTABLE}


class ModelReceiver(Receiver):
    """Make it, and receive with it, only while vLLM has the model in its checkpoint's layout.

    It refuses a source that does not fill every parameter, apart from those that match `exempt`.
    """

    def __init__(
        self,
        client: Client,
        name: str,
        source: str,
        model: Any,
        vllm_config: Any,
        *,
        exempt: Iterable[str] = (),
        timeout: float | None,
    ) -> None:
        self._model, self.source = model, source
        offered = [
            ParamMeta(name, getattr(torch, info.dtype), info.shape)
            for name, info in client.source_tensors(source, timeout).items()
        ]
        quantized = QuantizedWeights(model, vllm_config.model_config, offered)
        coverage = Coverage(model, bool(vllm_config.model_config.quantization), exempt)
        with coverage:
            plan = plan_loads(model, quantized.offered)
        targets, self._written_directly = _targets(plan)
        for shards in filter(None, targets.values()):
            for shard in shards:
                coverage.count(shard.data)
        # Where a whole tensor goes is known only once the model has loaded it.
        self._unchecked: Coverage | None = coverage
        if None not in targets.values():
            self._check_coverage()
        parallel = vllm_config.parallel_config
        rank, world_size = place_in_replica(parallel)
        super().__init__(
            client,
            replica_name(name, parallel.data_parallel_index),
            source,
            quantized.paired(targets),
            load=self._load_whole,
            rank=rank,
            world_size=world_size,
            device=next(model.parameters()).device,
            timeout=timeout,
        )

    def accept(self, *, verify: bool = False) -> int:
        version = super().accept(verify=verify)
        self._check_coverage()
        for name in self._written_directly:
            direct.mark_loaded(self._model, name)
        return version

    def _load_whole(self, tensors: list[tuple[str, Any]]) -> None:
        with torch.no_grad(), self._unchecked or contextlib.nullcontext():
            self._model.load_weights(tensors)

    def _check_coverage(self) -> None:
        if self._unchecked is not None and (incomplete := self._unchecked.incomplete()):
            raise InputError(f"{self.source} lacks all or part of {listed(incomplete)}")
        self._unchecked = None


def _targets(plan: Any) -> tuple[dict[str, list[Shard] | None], set[str]]:
    """Return the targets of the tensors that this rank needs, and the parameters that they fill."""
    targets, parameters = {}, set()
    for name, entry in plan.entries.items():
        places = plan.get_dest(name)
        if places is None or places:
            targets[name] = shards = _as_shards(entry, places) if places else None
            for write in entry.writes if shards else ():
                parameters.add(f"{write.module}.{write.tensor}".removeprefix("."))
    return targets, parameters


def _as_shards(entry: Any, places: Sequence[tuple[Any, Any]]) -> list[Shard] | None:
    """Return None if a place needs a reshape or a cast that only vLLM's loader can do."""
    dtypes = {tensor.dtype for _, tensor in places}
    if len(dtypes) > 1 or not (dtypes == {entry.dtype} or dtypes | {entry.dtype} <= _CASTABLE):
        return None
    shards = []
    for box, tensor in places:
        try:
            view = tensor.view([stop - start for start, stop in box])
        except RuntimeError:
            return None
        shards.append(Shard(view, entry.shape, [start for start, _ in box]))
    return shards
