"""Runs the named cases, or all of them. Start it with the Python of `.venv-engines`."""

import argparse
import dataclasses
import json
from pathlib import Path

from benchmarks.engines import first_token, weights
from benchmarks.support.report import show

CASES = {
    "update": weights.whole_update,
    "pause": weights.pause,
    "grpo": weights.grpo_steps,
    "first-token": first_token.beside_nixl,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.engines", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--json", type=Path, help="write the results here, and print nothing")
    options = parser.parse_args()
    results = [result for name in options.cases or CASES for result in CASES[name]()]
    if options.json:
        options.json.write_text(json.dumps(list(map(dataclasses.asdict, results))))
    else:
        show(results)
