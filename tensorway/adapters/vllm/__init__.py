"""The `tensorway` backend of vLLM's weight transfer. vLLM finds it by its entry point.

It may import vLLM, torch and the client. Nothing else of ours imports it.
"""

import contextlib


def register() -> None:
    """vLLM calls this in every process, maybe twice, so it loads nothing more."""
    try:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    except ImportError:  # a vLLM from before weight transfer must still start
        return
    with contextlib.suppress(ValueError):  # registered already
        WeightTransferEngineFactory.register_engine(
            "tensorway", "tensorway.adapters.vllm.engine", "TensorwayEngine"
        )
