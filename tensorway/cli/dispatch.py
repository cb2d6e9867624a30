"""Runs the subcommand that the user chose, and turns its errors into a message and an exit status.

`main` is the only caller. Only the chosen module of `commands` is imported, so that daemons start
quickly.
"""

import argparse
import importlib
import io
import json
import os
import signal
import sys
from typing import NoReturn

from tensorway.cli.interrupts import Interrupts
from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.release import RELEASE
from tensorway.telemetry.text import printable

COMMANDS = {
    "coordinator": "run the coordinator of a cluster",
    "agent": "run the agent of one node",
    "submit": "run a job: load, copy, verify, save",
    "plan": "show how a job would be routed, and move nothing",
    "status": "show nodes, tensor sets and transfers",
    "release": "free the sets that a job kept",
    "probe": "measure the bandwidth between agents",
    "trace": "record a timeline of the whole cluster",
    "doctor": "check this machine's GPUs and libraries",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        raise InputError(message)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"tensorway {RELEASE}")
        parser.exit()


def dispatch(words: list[str], interrupts: Interrupts) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # gRPC's own resolver reads only /etc/hosts and DNS, and would miss names from LDAP or NIS.
    os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
    # A command puts its results so far in `args.report`, and --json prints them if it then fails.
    args = argparse.Namespace(report={})
    try:
        parser = _parser(words[0] if words else None)
        with interrupts.allowed():
            parser.parse_args(words, args)
            status = int(args.run(args))
            sys.stdout.flush()
            return status
    except TensorwayError as error:
        _report_failure(str(error), args, words)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        _report_failure("interrupted", args, words)
        return 128 + (interrupts.received or signal.SIGINT)
    except BrokenPipeError:
        # The reader of our output has gone, as with `| head`. Point stdout at /dev/null, so that
        # Python's last flush does not print an error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = _Parser(
        prog="tensorway",
        description="Copy sharded tensors between groups of processes that shard them differently.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name == chosen:
            module = importlib.import_module(f"tensorway.cli.commands.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def _report_failure(message: str, args: argparse.Namespace, words: list[str]) -> None:
    shown = "\n".join(map(printable, message.split("\n")))
    print(f"tensorway: error: {shown}", file=sys.stderr, flush=True)
    if "--json" in words:
        print(json.dumps(args.report | {"state": "failed", "error": message}), flush=True)
