"""Imports what every engine needs, once, in the process that the engines are forked from."""

import importlib

from rigs.engines import cpu  # noqa: F401

for _module in (
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.run_batch",
    "vllm.entrypoints.llm",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu.standalone_model_runner",
):
    importlib.import_module(_module)

# vLLM would start another interpreter to inspect each model whose class it has not been given.
_registry = importlib.import_module("vllm").ModelRegistry
for _name in (
    "GPT2LMHeadModel",
    "Mamba2ForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3MoeForCausalLM",
    "TransformersForCausalLM",
    "WhisperForConditionalGeneration",
):
    _registry.register_model(_name, _registry.models[_name].load_model_cls())
