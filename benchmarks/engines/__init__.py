"""Measures a real vLLM on CPUs. The cases run in the environment `.venv-engines`."""

import json
import subprocess
import tempfile

from benchmarks.support.report import Result
from rigs.manual import ROOT


def main() -> list[Result]:
    with tempfile.NamedTemporaryFile("r") as file:
        command = [
            ROOT / ".venv-engines/bin/python",
            "-m",
            "benchmarks.engines",
            "--json",
            file.name,
        ]
        subprocess.run(command, cwd=ROOT, check=True, timeout=900)
        return [Result(**each) for each in json.load(file)]
