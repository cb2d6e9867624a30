"""`tensorway coordinator`."""

import argparse

from tensorway.cli import options
from tensorway.coordinator.config import DEFAULT_LISTEN, CoordinatorConfig
from tensorway.core.deadlines import DEFAULT_DEADLINE, Deadlines
from tensorway.formats.config.cluster import load_cluster
from tensorway.launch.lifeline import Lifeline
from tensorway.telemetry.logs import set_up_logging


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--listen",
        type=options.address,
        default=DEFAULT_LISTEN,
        metavar="HOST:PORT",
        help="where agents and commands reach it; port 0 picks one (default: %(default)s)",
    )
    parser.add_argument(
        "--deadline",
        type=options.seconds,
        default=DEFAULT_DEADLINE,
        metavar="SECONDS",
        help="a fault ends the transfers that it touches within this time (default: %(default)g)",
    )
    options.add_daemon_options(parser)


def run(args: argparse.Namespace) -> int:
    lifeline = Lifeline()
    config = CoordinatorConfig(
        listen=args.listen,
        cluster=load_cluster(args.cluster) if args.cluster else None,
        http=args.http,
        trace=args.trace_port,
        deadline=Deadlines(args.deadline).total,
        access=options.access_of(args),
    )
    set_up_logging("coordinator")
    from tensorway.coordinator.server import run_coordinator

    run_coordinator(config, lifeline.ready)
    return 0
