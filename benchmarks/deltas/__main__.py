"""Runs some of the cases, and can keep the trained steps in a file for the next run."""

import argparse
from pathlib import Path

from benchmarks.deltas import CASES, main
from benchmarks.support.report import show

parser = argparse.ArgumentParser("python -m benchmarks.deltas", description=__doc__)
parser.add_argument("--case", action="append", choices=CASES, help="by default, all of them")
parser.add_argument("--steps", type=Path, metavar="FILE.npz", help="made if it is missing")
arguments = parser.parse_args()
show(main(arguments.case or CASES, arguments.steps))
