"""`tensorway agent` builds an agent's configuration from the flags, and runs it until it stops."""

import argparse
import os
import re
import socket
from pathlib import Path

from tensorway.cli import options
from tensorway.core.cluster.declared import Cluster
from tensorway.core.errors import InputError
from tensorway.core.system.address import parse_host
from tensorway.formats.checkpoints.data_dir import DataDir, plain_url
from tensorway.formats.config.cluster import load_cluster
from tensorway.launch.parent_watch import ParentWatch
from tensorway.nodeagent.config import AgentConfig
from tensorway.telemetry.logs import set_up_logging


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_coordinator(parser)
    parser.add_argument("--name", metavar="NODE", help="this node's name (default: the host name)")
    parser.add_argument(
        "--socket", metavar="PATH", help="where local clients connect (default: $TENSORWAY_AGENT)"
    )
    parser.add_argument("--socket-group", metavar="GROUP", help="let this group use the socket too")
    parser.add_argument(
        "--data-dir",
        default=".",
        metavar="DIR",
        help="jobs load and save only inside this folder (default: the current one)",
    )
    parser.add_argument(
        "--allow-url",
        action="append",
        default=[],
        type=options.checked(plain_url),
        metavar="PREFIX",
        help="jobs may load from under this s3://, gs:// or https:// URL; repeatable",
    )
    # This hidden flag is for `submit --local`, where a job may use any path that the user can.
    parser.add_argument("--any-path", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument(
        "--address",
        type=options.checked(parse_host),
        metavar="HOST",
        help="where peers reach this node on networks that declare no address "
        "(default: the address that reaches the coordinator)",
    )
    parser.add_argument("--require-gpu", action="store_true", help="do not start without a GPU")
    parser.add_argument(
        "--require-rdma",
        action="store_true",
        help="do not start unless its GPUs can use InfiniBand or RoCE",
    )
    parser.add_argument(
        "--data-ports",
        type=_port_range,
        default=range(0),
        metavar="LOW-HIGH",
        help="the workers listen only on these ports, one each (default: any free port)",
    )
    options.add_daemon_options(parser)


def run(args: argparse.Namespace) -> int:
    parent_watch = ParentWatch()
    name = socket.gethostname() if args.name is None else args.name
    socket_path = args.socket or os.environ.get("TENSORWAY_AGENT")
    config = AgentConfig(
        coordinator=options.coordinator_of(args),
        name=name,
        cluster=_cluster_with(name, args.cluster) if args.cluster else None,
        socket=Path(socket_path) if socket_path else None,
        socket_group=args.socket_group,
        data_dir=DataDir(None if args.any_path else _folder(args.data_dir), tuple(args.allow_url)),
        address=args.address,
        require_gpu=args.require_gpu,
        require_rdma=args.require_rdma,
        data_ports=args.data_ports,
        http=args.http,
        trace=args.trace_port,
        access=options.daemon_access_of(args),
    )
    set_up_logging(name)
    from tensorway.nodeagent.server import run_agent

    run_agent(config, parent_watch.ready)
    return 0


def _cluster_with(node: str, file: str) -> Cluster:
    cluster = load_cluster(file)
    try:
        cluster.topology.node(node)
    except InputError as error:
        raise InputError(f"{file}: {error}; pass --name") from None
    return cluster


def _port_range(text: str) -> range:
    found = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text)
    if not (found and 0 < int(found[1]) <= int(found[2]) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not LOW-HIGH, with ports from 1 to 65535")
    return range(int(found[1]), int(found[2]) + 1)


def _folder(text: str) -> Path:
    if not os.path.isdir(text):
        raise InputError(f"--data-dir {text}: no such folder")
    return Path(text).resolve()
