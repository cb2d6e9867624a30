"""The arguments that `submit` and `plan` share."""

import argparse
from dataclasses import fields, replace

from tensorway.cli import options
from tensorway.core.plans.problem import Hints
from tensorway.formats.config.job import Job, chunk_size, load_job


def add_job(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", help="the job file")
    options.add_json(parser)
    options.add_seconds(parser, "--wait", 10.0, "how long to wait for the job's nodes to onboard")
    options.add_seconds(
        parser, "--timeout", 3600.0, "the most that a load, a copy or a save may take"
    )
    hints = parser.add_argument_group(
        "hints", "each replaces its key under `hints:` in the job file"
    )
    for flag, key, value, text in (
        ("--force-relay", "force_relays", "NODE", "route through this node"),
        ("--forbid-relay", "forbid_relays", "NODE", "never relay through this node"),
        ("--only-network", "only_networks", "NETWORK", "use only this network"),
    ):
        hints.add_argument(
            flag, dest=key, action="append", metavar=value, help=f"{text}; repeatable"
        )
    hints.add_argument(
        "--max-paths", type=options.count, metavar="N", help="use at most N parallel paths"
    )
    hints.add_argument(
        "--chunk-size",
        type=options.checked(chunk_size),
        metavar="SIZE",
        help="the size of each message, such as 1MiB",
    )
    options.add_access(parser)


def job_of(args: argparse.Namespace) -> Job:
    """Loads the job file, and replaces its hints with any that were given as flags."""
    job = load_job(args.job)
    given = {field.name: getattr(args, field.name, None) for field in fields(Hints)}
    flags = {key: tuple(x) if isinstance(x, list) else x for key, x in given.items() if x}
    return replace(job, hints=replace(job.hints, **flags))  # type: ignore[arg-type]
