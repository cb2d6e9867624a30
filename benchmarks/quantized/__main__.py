"""Runs the named parts of the benchmark, or all of them."""

import sys

from benchmarks.quantized import PARTS
from benchmarks.support.report import show

if __name__ == "__main__":
    show([result for name in sys.argv[1:] or PARTS for result in PARTS[name]()])
