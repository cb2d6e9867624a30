"""The `tensorway` backend of vLLM's weight transfer. vLLM finds it by its entry point.

It may import vLLM, torch and the client. No other part of Tensorway imports it.
"""

import contextlib


def register() -> None:
    """Register the backend by name, without importing it.

    vLLM calls this in every process, possibly twice, whether or not the backend is used.
    """
    try:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    # An older vLLM has no weight transfer, and must still be able to start.
    except ImportError:
        return
    with contextlib.suppress(ValueError):  # it is already registered
        WeightTransferEngineFactory.register_engine(
            "tensorway", "tensorway.adapters.vllm.engine", "TensorwayEngine"
        )
