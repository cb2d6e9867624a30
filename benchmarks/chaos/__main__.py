"""Runs the model-based test, and then injects seeded faults into a real cluster.

The faults need the right to make network namespaces.
"""

import argparse
import itertools
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.support.report import Result, show
from rigs import netns
from rigs.chaos.cluster import chaos_cluster
from rigs.chaos.rounds import RoundRunner, Totals
from rigs.chaos.seeded_faults import faults
from rigs.model.runner import LENGTH, model_runner


def check_model(args: argparse.Namespace) -> list[Result]:
    failures = 0
    with model_runner(logs=args.logs and args.logs / "model") as runner:
        for failure in runner.run(range(args.seed, args.seed + args.sequences), args.length):
            print(runner.shrink(failure) if args.shrink else failure, flush=True)
            failures += 1
    counts = runner.counts
    checked = f"{counts['deliveries']:,} deliveries, {counts['page copies']:,} page copies"
    checked += f", {counts['deltas']:,} deltas"
    detail = f"{counts['operations']:,} operations, {checked}, {counts['reads']:,} reads"
    return [Result("Sequences that break the model", failures, "", at_most=0, detail=detail)]


def inject_faults(args: argparse.Namespace) -> list[Result]:
    sequence = itertools.islice(faults(args.seed), args.skip, args.skip + args.faults)
    with tempfile.TemporaryDirectory(prefix="chaos-") as scratch:
        folder = (args.logs or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        with chaos_cluster(folder, args.deadline) as cluster:
            totals = RoundRunner(cluster, args.deadline, partial(print, flush=True)).run(sequence)
    print(*totals.wrong, *totals.hangs, *totals.unusable, sep="\n")
    return results(totals, args.deadline)


def results(totals: Totals, deadline: float) -> list[Result]:
    during = 100 * totals.during_transfer / max(totals.faults, 1)
    ended = f"{totals.completed:,} completed ({totals.deltas:,} deltas), {totals.failed:,} failed"
    limit = f"deadline {deadline:g} s, and the planning of any retry"
    return [
        Result("Faults during a transfer", during, "%", 80, detail=f"of {totals.faults}"),
        Result("Wrong or mixed reads", len(totals.wrong), "", None, 0, f"of {totals.reads:,}"),
        Result("Hangs", len(totals.hangs), "", at_most=0, detail=ended),
        Result("Survivors left unusable", len(totals.unusable), "", at_most=0),
        Result("Slowest error after a fault", totals.slowest_failure, "s", detail=limit),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1, help="the same seed gives the same sequence")
    parser.add_argument("--skip", type=int, default=0, help="leave out this many faults first")
    parser.add_argument("--deadline", type=float, default=2.0, metavar="SECONDS")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep the daemons' logs here")
    parser.add_argument("--only", choices=["model", "faults"], help="leave out the other part")
    model = parser.add_argument_group("the model-based test")
    model.add_argument("--sequences", type=int, default=200, help="how many seeds, from --seed on")
    model.add_argument("--length", type=int, default=LENGTH, help="steps in each sequence")
    model.add_argument("--shrink", action="store_true", help="cut each failing sequence down")
    args = parser.parse_args()
    if args.only != "model" and (reason := netns.unavailable()):
        sys.exit(f"chaos cannot inject faults: {reason}. `--only model` runs without them.")
    measures = check_model(args) if args.only != "faults" else []
    measures += inject_faults(args) if args.only != "model" else []
    show(measures)
    return 0 if all(measure.met for measure in measures) else 1


if __name__ == "__main__":
    sys.exit(main())
