"""Runs one half of the benchmark."""

import argparse

from benchmarks.kv_grants import layers, one_page
from benchmarks.support.report import show

HALVES = {"pages": one_page, "layers": layers}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.kv_grants", description=__doc__)
    parser.add_argument("half", choices=HALVES)
    show(list(HALVES[parser.parse_args().half]()))
