import json
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "prefill_decode.py"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "My cat is called Zanzibar and my dog is called Oslo. Every morning, my cat"


def test_decode_generates_what_one_process_would():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    command = [sys.executable, EXAMPLE, PROMPT, "--tokens", "12"]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=280)
    prompt = AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    alone = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, -12:]
    assert json.loads(done.stdout)["tokens"] == alone.tolist()
