"""The `tensorway` load format, which starts a vLLM engine from a set instead of from files.

`register` imports it in every vLLM process, so it imports the rest only when it is used.
"""

import dataclasses
import secrets
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.distributed import get_world_group
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from tensorway.client import connect
from tensorway.core.errors import InputError, listed


@dataclasses.dataclass
class Options:
    """The keys of `model_loader_extra_config`."""

    source: str
    socket: str | None = None
    version: int | None = None
    min_version: int | None = None
    verify: bool = False
    timeout: float | None = None


class TensorwayLoader(BaseModelLoader):
    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        given = load_config.model_loader_extra_config or {}
        known = [field.name for field in dataclasses.fields(Options)]
        if "source" not in given or set(given) - set(known):
            raise InputError(
                "the tensorway load format needs a 'source' in model_loader_extra_config, and "
                f"takes only {listed(known)}: it got {listed(given) or 'nothing'}"
            )
        self._options = Options(**given)

    def download_model(self, model_config: Any) -> None:
        """There are no files to download."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        from tensorway.adapters.vllm.model_receiver import ModelReceiver, direct

        options, config = self._options, get_current_vllm_config()
        if reason := "LoRA" if config.lora_config else direct.direct_reload_refusal(config):
            raise InputError(f"the tensorway load format cannot be used with {reason}")
        # vLLM makes a load plan only during an update, so begin one. The caller ends it, by
        # processing the weights as it does after any load.
        direct.record_checkpoint_layout(model)
        if not direct.reloads_directly(model):
            raise InputError("the tensorway load format cannot be used with online quantisation")
        direct.begin_direct_reload(model)
        name = get_world_group().broadcast_object(f"vllm-{secrets.token_hex(4)}")
        with connect(options.socket) as client:
            ModelReceiver(
                client, name, options.source, model, config, timeout=options.timeout
            ).receive(options.version, min_version=options.min_version, verify=options.verify)
        del model._direct_reload_begun
