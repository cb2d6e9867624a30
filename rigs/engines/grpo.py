"""Runs `examples/grpo.py` on a tiny model, and reads what TRL measured while it trained."""

import json
import runpy
from pathlib import Path

from rigs.manual import ROOT

STEPS = 3
SERVER_OPTIONS = {
    "weight_transfer_config": {"backend": "tensorway"},
    "logprobs_mode": "processed_logprobs",
    "enable_scale_out": True,
    "load_format": "dummy",
}


def run_example(model, url, output):
    given = {"model": model, "server": url, "output": output, "steps": STEPS, "learning-rate": 0.01}
    arguments = [f"--{name}={value}" for name, value in given.items()]
    runpy.run_path(str(ROOT / "examples/grpo.py"))["main"]([*arguments, "--cpu"])


def differences(output):
    """Gives each step's largest gap between the engine's log-probabilities and the trainer's."""
    state = json.loads(Path(output, f"checkpoint-{STEPS}/trainer_state.json").read_text())
    key = "sampling/sampling_logp_difference/max"
    return [step[key] for step in state["log_history"] if key in step]
