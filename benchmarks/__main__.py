"""Runs the named benchmarks, or all of them. Exits with 1 if any fails or misses a target."""

import argparse
import importlib
import multiprocessing
import sys
from pathlib import Path

from benchmarks.support.report import show


def available() -> list[str]:
    """Lists the benchmarks without importing them, since some load large libraries."""
    here = Path(__file__).parent
    files = {file.stem: file for file in here.glob("[a-z]*.py")}
    files |= {file.parent.name: file for file in here.glob("*/__init__.py")}
    return sorted(name for name, file in files.items() if "\ndef main(" in file.read_text())


def run(name: str) -> None:
    show(results := importlib.import_module(f"benchmarks.{name}").main())
    sys.exit(not all(result.met for result in results))


def main() -> int:
    known = available()
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    names = parser.parse_args().names or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown benchmark {unknown[0]!r}; the benchmarks are {', '.join(known)}")
    failed = []
    for name in names:
        print(f"\n{name}", flush=True)
        # Each runs in its own process, so none inherits another's threads, memory or environment.
        process = multiprocessing.get_context("fork").Process(target=run, args=(name,))
        process.start()
        process.join()
        if process.exitcode:
            failed.append(name)
    if failed:
        print(f"\nFailed, or missed a target: {', '.join(failed)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
