"""`tensorway release` frees the sets that a job left attached with `keep: true`."""

import argparse
import json
from fnmatch import fnmatchcase

from tensorway.cli import options
from tensorway.cli.jobs.agent_calls import JobCalls
from tensorway.core.errors import InputError, listed
from tensorway.formats.config.value import suggestion
from tensorway.protos import jobs_pb2 as pb
from tensorway.protos.values_pb2 import Names
from tensorway.telemetry.text import printable

_RELEASE_SECONDS = 60.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", metavar="SET", help="a set's name, or a quoted glob")
    options.add_coordinator(parser)
    options.add_json(parser)
    options.add_access(parser)


def run(args: argparse.Namespace) -> int:
    with options.connect(args) as control:
        attached = [each["name"] for each in control.status()["sets"]]
        wanted = {pattern: _matching(pattern, attached) for pattern in args.names}
        request = pb.Request(release=Names(names={n for names in wanted.values() for n in names}))
        nodes = control.topology().by_name
        replies = JobCalls(control, _RELEASE_SECONDS).ask(dict.fromkeys(nodes, request))
    released = sorted({name for reply in replies.values() for name in reply.names})
    args.report["released"] = released
    for name in () if args.json else released:
        print(f"Released {printable(name)}")
    for names in wanted.values():
        if not set(names) & set(released):
            raise InputError(f"no job kept {listed(names)}: a client or a running job holds it")
    if args.json:
        print(json.dumps(args.report))
    return 0


def _matching(pattern: str, attached: list[str]) -> list[str]:
    if pattern in attached:
        return [pattern]
    if found := [name for name in attached if fnmatchcase(name, pattern)]:
        return found
    advice = suggestion(pattern, attached, "sets") if attached else "there are none"
    raise InputError(f"no set matches {pattern!r}: {advice}")
