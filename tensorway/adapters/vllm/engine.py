"""The weight-transfer engine that vLLM runs in each of its workers.

vLLM's load plan says which slice of each source tensor belongs in which parameter. This module
turns that plan into a request for `Receiver`, which does the pull.
"""

import fnmatch
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.weight_transfer import base
from vllm.model_executor.model_loader import reload

from tensorway.adapters.vllm.receiver import Receiver, RequestedTensor
from tensorway.client.rpc.calls import DEFAULT_TIMEOUT
from tensorway.core.errors import InputError, listed

if not hasattr(reload, "plan_loads"):
    raise InputError("the tensorway backend needs vLLM 0.35 or later, for its load plans")


@dataclass
class InitInfo(base.WeightTransferInitInfo):
    name: str  # the name of this engine's set
    source: str
    socket: str | None = None
    timeout: float = DEFAULT_TIMEOUT


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):
    version: int | None = None
    min_version: int | None = None
    verify: bool = False


class TensorwayEngine(base.WeightTransferEngine[InitInfo, UpdateInfo]):
    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    _receiver: Receiver | None = None
    _plan: Any = None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        self.shutdown()
        reload.check_plannable(self.model)
        parallel = self.parallel_config
        replica = parallel.data_parallel_index
        self._receiver = Receiver(
            f"{init_info.name}.{replica}" if replica else init_info.name,
            init_info.source,
            socket=init_info.socket,
            rank=parallel.rank % parallel.world_size,
            world_size=parallel.world_size,
            device=self.device,
            timeout=init_info.timeout,
        )

    def start_weight_update(self) -> None:
        self._connected()
        reload.start_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # The base class's version also waits for the accelerator, which fails on a machine without
        # one.
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: UpdateInfo) -> None:
        receiver = self._connected()
        if self._plan is None:
            self._plan = self._make_plan(receiver)
        requested = {
            name: RequestedTensor(entry.shape, entry.dtype, self._plan.get_dest(name))
            for name, entry in self._plan.entries.items()
        }
        whole = receiver.receive(
            requested, update_info.version, update_info.min_version, update_info.verify
        )
        for parameter in _elements_written(self._plan):
            reload.direct.mark_loaded(self.model, parameter)
        if whole:
            self.model.load_weights(whole.items())

    def finish_weight_update(self) -> None:
        reload.finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        if self._receiver is not None:
            self._receiver.close()
        self._receiver = self._plan = None

    def _connected(self) -> Receiver:
        if self._receiver is None:
            raise InputError("call init_weight_transfer_engine first")
        return self._receiver

    def _make_plan(self, receiver: Receiver) -> Any:
        offered = [
            base.ParamMeta(name, getattr(torch, holding.dtype.name), holding.shape)
            for name, holding in receiver.source_tensors().items()
        ]
        plan = reload.plan_loads(self.model, offered)
        if missing := self._incomplete_parameters(plan):
            raise InputError(f"{receiver.source} lacks all or part of {listed(missing)}")
        return plan

    def _incomplete_parameters(self, plan: Any) -> list[str]:
        """Return the names of the parameters that the plan does not fill completely.

        vLLM's own check misses a fused weight that lacks one of its parts, and misses everything if
        the model was started with dummy weights.
        """
        if self.model_config.quantization or any(e.writes is None for e in plan.entries.values()):
            # These parameters may be padded, derived, or filled by the model's own code, so
            # counting elements proves nothing.
            return []
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        filled: Counter[int] = Counter()
        for name, size in _elements_written(plan).items():
            filled[id(parameters.get(name))] += size
        kept = getattr(self.model_config, "sleep_preserve_parameter_names", None) or ()
        return [
            name
            for name, parameter in self.model.named_parameters()
            if filled[id(parameter)] < self._required_elements(name, parameter)
            and not any(fnmatch.fnmatchcase(name, pattern) for pattern in kept)
        ]

    def _required_elements(self, name: str, parameter: Any) -> int:
        layer = self.model.get_submodule(name.rpartition(".")[0])
        if (indices := getattr(layer, "shard_indices", None)) is not None:  # a padded vocabulary
            return min(indices.num_org_elements, parameter.numel())
        if getattr(parameter, "fill_on_reload", False):
            return 1
        return int(parameter.numel()) if parameter.ndim else 0


def _elements_written(plan: Any) -> Counter[str]:
    """Count how many elements of each parameter the plan writes directly."""
    sizes: Counter[str] = Counter()
    for entry in plan.entries.values():
        for write in entry.writes or ():
            name = f"{write.module}.{write.tensor}" if write.module else write.tensor
            sizes[name] += torch.Size(write.dst.shape).numel()
    return sizes
