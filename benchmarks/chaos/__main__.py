"""Injects seeded faults into a real cluster. It needs the right to make network namespaces."""

import argparse
import itertools
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.report import Result, show
from rigs import netns
from rigs.chaos.cluster import chaos_cluster
from rigs.chaos.rounds import RoundRunner, Totals
from rigs.chaos.seeded_faults import faults


def results(totals: Totals, deadline: float) -> list[Result]:
    during = 100 * totals.during_transfer / max(totals.faults, 1)
    ended = f"{totals.completed:,} completed, {totals.failed:,} failed"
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
    args = parser.parse_args()
    if reason := netns.unavailable():
        sys.exit(f"chaos cannot run: {reason}")
    sequence = itertools.islice(faults(args.seed), args.skip, args.skip + args.faults)
    with tempfile.TemporaryDirectory(prefix="chaos-") as scratch:
        folder = (args.logs or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        with chaos_cluster(folder, args.deadline) as cluster:
            totals = RoundRunner(cluster, args.deadline, partial(print, flush=True)).run(sequence)
    print(*totals.wrong, *totals.hangs, *totals.unusable, sep="\n")
    measures = results(totals, args.deadline)
    show(measures)
    return 0 if all(measure.met for measure in measures) else 1


if __name__ == "__main__":
    sys.exit(main())
