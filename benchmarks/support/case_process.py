"""The script that runs one side of `against_release`, on whichever Tensorway its Python has.

Its arguments are a module, a function in it, and that function's arguments. It first prints where
Tensorway came from and the names of the cases. It then answers each name that it reads with a time.
"""

import importlib
import json
import sys
from pathlib import Path

import tensorway as tw


def serve(module: str, function: str, *arguments: str) -> None:
    # The checkout goes last on the path, so it supplies the benchmarks and not Tensorway.
    sys.path.append(str(Path(__file__).parents[2]))
    answers, sys.stdout = sys.stdout, sys.stderr
    with getattr(importlib.import_module(module), function)(*arguments) as timers:
        print(json.dumps([tw.__file__, list(timers)]), file=answers, flush=True)
        for line in sys.stdin:
            print(json.dumps(timers[line.removesuffix("\n")]()), file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
