"""`tensorway coordinator` builds the configuration from the flags, and runs the coordinator."""

import argparse

from tensorway.cli import options
from tensorway.coordinator.config import DEFAULT_LISTEN, CoordinatorConfig
from tensorway.core.deadlines import DEFAULT_DEADLINE, Deadlines
from tensorway.formats.config.cluster import load_cluster
from tensorway.launch.parent_watch import ParentWatch
from tensorway.telemetry.logs import set_up_logging


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--listen",
        type=options.address,
        default=DEFAULT_LISTEN,
        metavar="HOST:PORT",
        help="where agents and commands reach it; port 0 picks one (default: %(default)s)",
    )
    options.add_seconds(
        parser,
        "--deadline",
        DEFAULT_DEADLINE,
        "the transfers that a fault affects end within this time",
    )
    options.add_daemon_options(parser)


def run(args: argparse.Namespace) -> int:
    parent_watch = ParentWatch()
    config = CoordinatorConfig(
        listen=args.listen,
        cluster=load_cluster(args.cluster) if args.cluster else None,
        http=args.http,
        trace=args.trace_port,
        deadline=Deadlines(args.deadline).total,
        access=options.daemon_access_of(args),
    )
    set_up_logging("coordinator")
    from tensorway.coordinator.server import run_coordinator

    run_coordinator(config, parent_watch.ready)
    return 0
