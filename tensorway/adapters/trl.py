"""TRL's trainers, with Tensorway in place of their own weight sync to a vLLM server.

TRL has no registry for that. So `TensorwaySync` keeps TRL from making its NCCL group, and replaces
the method that TRL calls before it generates with new weights.
"""

from typing import Any
from unittest import mock

from tensorway.adapters.receiver import forget_version
from tensorway.adapters.releases import importing
from tensorway.adapters.trainers import peft_merged
from tensorway.adapters.vllm import Updater
from tensorway.client import TensorSet, connect
from tensorway.core.errors import InputError, TensorwayError

with importing("trl"):
    import trl
    from accelerate.utils import broadcast_object_list, is_peft_model
    from trl.distributed import DistributedBackend
    from trl.generation.vllm_client import VLLMClient

__all__ = ["GRPOTrainer", "TensorwaySync"]


class TensorwaySync:
    """List it before a trainer of TRL's among a class's bases.

    It adds the keyword `tensorway_name`, which names the trainer's set.
    """

    def __init__(self, *args: Any, tensorway_name: str = "policy", **kwargs: Any) -> None:
        with mock.patch.object(VLLMClient, "init_communicator"):
            super().__init__(*args, **kwargs)
        generation = getattr(self, "vllm_generation", None)
        if generation is None or generation.mode != "server":
            raise InputError('Tensorway needs use_vllm=True and vllm_mode="server" in the config')
        generation.sync_weights = _WeightSync(self, generation, tensorway_name).run


class GRPOTrainer(TensorwaySync, trl.GRPOTrainer):
    """`trl.GRPOTrainer`, which updates its vLLM server through Tensorway."""


class _WeightSync:
    """One process of the trainer. All hold or share the model, and the main one calls vLLM."""

    def __init__(self, trainer: Any, generation: Any, name: str) -> None:
        self._trainer, self._name = trainer, name
        self._model, self._accelerator = generation.model, generation.accelerator
        backend = DistributedBackend(self._accelerator)
        if backend.is_zero3 or backend.fsdp_version == 1:
            raise InputError("Tensorway cannot see the shards of ZeRO-3 or FSDP1: use FSDP2")
        self._client = connect()
        self._policy: TensorSet | None = None
        self._version = -1
        self._updater = None
        if self._accelerator.is_main_process:
            # The server is idle during a sync, so a prefetch would only cost memory.
            server = generation.vllm_client.base_url
            self._updater = Updater(self._client, name, [server], prefetch=False)

    def run(self) -> None:
        # The model is sharded only once training begins.
        self._policy = self._policy or self._client.attach(
            self._name,
            peft_merged(self._model) if is_peft_model(self._model) else self._model,
            rank=self._accelerator.process_index,
            world_size=self._accelerator.num_processes,
        )
        # Versions must rise, even if `train` is called again.
        self._version = max(self._trainer.state.global_step, self._version + 1)
        with self._policy.write(self._version):
            pass
        results = self._updater.update(self._version) if self._updater else {}
        errors = [str(result.error) for result in results.values() if result.error]
        (error,) = broadcast_object_list(["; ".join(errors)])
        # TRL changes the weights without asking, so the set may hold a version only during a sync.
        forget_version(self._policy, self._version + 1)
        if error:
            raise TensorwayError(f"the vLLM server was not updated: {error}")
