"""Trains a real model with AdamW, and keeps what each step changes in its bfloat16 weights.

The benchmarks then replay the steps, so that training does not compete with the copies.
"""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from benchmarks.support.weights import MODEL

# The model's weights are several times larger than is typical, and so are these learning rates.
# They change about 1% and about 3% of the elements.
RATES = {"1%": 4.5e-6, "3%": 1.7e-5}
STEPS = 3  # at each rate
_WARM_UP, _BATCH = 8, (2, 64)

Weights = dict[str, np.ndarray]


class Step(NamedTuple):
    label: str  # a key of RATES
    changes: dict[str, tuple[np.ndarray, np.ndarray]]  # each tensor's flat indices and new bits

    @property
    def count(self) -> int:
        return sum(len(indices) for indices, _ in self.changes.values())

    def apply(self, weights: Weights) -> None:
        for name, (indices, bits) in self.changes.items():
            weights[name].reshape(-1).view(np.uint16)[indices] = bits


def load_steps(file: Path) -> tuple[Weights, list[Step]]:
    """Returns the weights before the first step, and the steps. It trains if `file` is missing."""
    if not file.exists():
        np.savez(file, **dict(_train()))
    with np.load(file) as stored:
        names = [key.removeprefix("start/") for key in stored if key.startswith("start/")]
        steps = [
            Step(label, {n: (stored[f"{key}/at/{n}"], stored[f"{key}/bits/{n}"]) for n in names})
            for label in RATES
            for key in (f"{label}/{number}" for number in range(STEPS))
        ]
        # A vector becomes one row, so that every tensor has columns to split.
        start = {name: np.atleast_2d(stored[f"start/{name}"]) for name in names}
        return {name: bits.view(ml_dtypes.bfloat16) for name, bits in start.items()}, steps


def _train() -> Iterator[tuple[str, np.ndarray]]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = MODEL.removeprefix("hf://")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = inspect.getsource(inspect)[:40_000]  # any real text will do
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    batches = iter(tokens.split(_BATCH[0] * _BATCH[1]))
    torch.manual_seed(0)
    # The checkpoint is in bfloat16. Masters that have been trained lie anywhere between two values.
    for parameter in model.parameters():
        parameter.data.view(torch.int32).add_(torch.randint_like(parameter, -32767, 32768).int())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(rate: float) -> None:
        optimizer.param_groups[0]["lr"], batch = rate, next(batches).view(_BATCH)
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()

    def rounded() -> Weights:
        parameters = model.named_parameters()
        return {n: p.detach().bfloat16().view(torch.uint16).numpy() for n, p in parameters}

    for _ in range(_WARM_UP):
        step(RATES["1%"])
    before = rounded()
    yield from ((f"start/{name}", bits) for name, bits in before.items())
    for label, rate in RATES.items():
        for number in range(STEPS):
            step(rate)
            for name, bits in (now := rounded()).items():
                indices = np.flatnonzero(bits != before[name])
                yield f"{label}/{number}/at/{name}", indices.astype(np.int32)
                yield f"{label}/{number}/bits/{name}", bits.reshape(-1)[indices]
            before = now
