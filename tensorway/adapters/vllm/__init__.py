"""Plugs Tensorway into vLLM, as a backend of its weight transfer, a load format and a KV connector.

vLLM finds `register` by its entry point. `Updater` runs in the trainer, and needs no vLLM. The
other modules run in vLLM's processes, and may import vLLM, torch and the client.
"""

import contextlib

from tensorway.adapters.vllm.updater import Updater, UpdateResult

__all__ = ["UpdateResult", "Updater", "register"]


def register() -> None:
    """Register the backend, the load format and the connector with vLLM.

    vLLM calls this in every process, possibly twice, whether or not Tensorway is used. So a release
    of vLLM that lacks one of these registries must still be able to start.
    """
    with contextlib.suppress(ImportError):
        from vllm.model_executor.model_loader import register_model_loader

        from tensorway.adapters.vllm.loader import TensorwayLoader

        register_model_loader("tensorway")(TensorwayLoader)
    with contextlib.suppress(ImportError, ValueError):  # a ValueError if it is already registered
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory

        WeightTransferEngineFactory.register_engine(
            "tensorway", "tensorway.adapters.vllm.engine", "TensorwayEngine"
        )
    with contextlib.suppress(ImportError, ValueError):
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

        KVConnectorFactory.register_connector(
            "TensorwayConnector", "tensorway.adapters.vllm.kv.connector", "TensorwayConnector"
        )
