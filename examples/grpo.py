"""Trains a model with TRL's GRPO, while a vLLM server generates and Tensorway syncs the weights.

The model learns to answer sums with digits alone. docs/trl.md says how to start the server.
"""

import argparse

from datasets import Dataset
from trl import GRPOConfig

from tensorway.adapters.trl import GRPOTrainer  # in place of trl.GRPOTrainer


def share_of_digits(completions, **_):
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen2.5-0.5B-Instruct")
    parser.add_argument("--server", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--output", default="out/grpo")
    parser.add_argument("--cpu", action="store_true", help="train on the CPU, in float32")
    options = parser.parse_args(arguments)

    config = GRPOConfig(
        options.output,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=options.server,
        max_steps=options.steps,
        learning_rate=options.learning_rate,
        max_completion_length=16,
        logging_steps=1,
        use_cpu=options.cpu,
        bf16=not options.cpu,
    )
    sums = [{"prompt": f"{a} + {b} ="} for a in range(20) for b in range(20)]
    trainer = GRPOTrainer(
        model=options.model,
        reward_funcs=share_of_digits,
        args=config,
        train_dataset=Dataset.from_list(sums),
    )
    trainer.train()


if __name__ == "__main__":
    main()
