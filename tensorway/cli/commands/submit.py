"""`tensorway submit` plans a job, then loads, copies, verifies and saves it.

`JobExecution` does the work. This module shows the progress and builds the JSON report.
"""

import argparse
import json
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tensorway.cli import options
from tensorway.cli.jobs import options as job_options
from tensorway.cli.jobs.agent_calls import JobCalls
from tensorway.cli.jobs.execution import JobExecution
from tensorway.cli.jobs.problem import JobProblem, plan_on_cluster
from tensorway.cli.views.job import JobView
from tensorway.cli.views.plan_report import PlanReport, describe_route
from tensorway.client.control import CoordinatorSession
from tensorway.core.errors import InputError, TensorwayError, listed
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import Address
from tensorway.core.units import format_seconds, format_size, format_speed
from tensorway.formats.config.job import Job
from tensorway.formats.config.job_sets import check_saves_apart
from tensorway.launch.local import LocalCluster
from tensorway.launch.token import new_token, token_environment

_ROUTES_SHOWN = 4
_KEYS_FROM_PLAN = ("predicted_seconds", "lower_bound_seconds", "planning_seconds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    options.add_coordinator(where)
    where.add_argument(
        "--local", metavar="CLUSTER", help="start this cluster file's daemons here, for this job"
    )
    parser.add_argument(
        "--repeat", type=options.count, default=1, metavar="N", help="copy N times, and time each"
    )
    parser.add_argument(
        "--verify", action="store_true", help="compare every destination shard with the source"
    )
    job_options.add_job(parser)


def run(args: argparse.Namespace) -> int:
    # The report is filled in as the job goes, so that a failure shows what is known by then.
    report: dict[str, Any] = args.report
    report |= dict.fromkeys(_KEYS_FROM_PLAN)
    report |= {"bytes": 0, "traffic": [], "destinations": [], "runs": [], "verified": None}
    view = JobView(args.json)
    report |= {"revisions": {}, "warnings": view.warnings}
    job = job_options.job_of(args)
    _note_destinations(report, [spec.name for spec in job.destinations], done=())
    with _connect(args, view) as control, JobCalls(control, args.timeout) as calls:
        _run_job(job, args, control, calls, view)
    if args.json:
        print(json.dumps(report | {"state": "done", "error": None}))
    return 0


@contextmanager
def _connect(args: argparse.Namespace, view: JobView) -> Iterator[CoordinatorSession]:
    """Connects to the coordinator. With --local, it first starts a cluster for this job."""
    if args.local is None:
        options.coordinator_of(args, "--local CLUSTER")
        with options.connect(args) as control:
            yield control
        return
    # These agents can write wherever this user can, so a token keeps the machine's other users out.
    token = new_token()
    env = token_environment(token) | {f"TENSORWAY_TLS_{name}": "" for name in ("CERT", "KEY", "CA")}
    with view.busy("Starting the cluster"):
        cluster = LocalCluster(args.local, data_dir=None, env=env)
    with (
        cluster,
        CoordinatorSession(Address.parse(cluster.coordinator), Credentials(token)) as control,
    ):
        view.line("Cluster", f"a coordinator and agents for {', '.join(cluster.nodes)}")
        yield control


def _run_job(
    job: Job, args: argparse.Namespace, control: CoordinatorSession, calls: JobCalls, view: JobView
) -> None:
    report = args.report
    with view.busy("Planning"):
        problem, plan = plan_on_cluster(job, control, calls, 0 if args.local else args.wait)
        names = [each.name for each in problem.destinations]
        _note_destinations(report, names, done=())
        check_saves_apart(problem.new_sets, one_disk=bool(args.local))
        execution = JobExecution(problem, control, calls)
        execution.check()
    view.warn([*problem.warnings, *problem.revisions.warnings, *execution.warnings])
    view.revisions(problem.revisions.resolved)
    report["revisions"] = problem.revisions.resolved
    planned = plan.json()
    report |= {key: planned[key] for key in _KEYS_FROM_PLAN}
    _show_routes(plan, view)
    _load(problem, execution, view)
    for number in range(args.repeat):
        if execution.remaining:
            _copy(execution, args, view, f"Copy {number + 1}", planned["bytes"])
    if report["verified"]:
        view.line("Verified", f"every byte matches the source{_casts(problem)}", "green")
    if execution.remaining:
        with view.busy("Saving"):
            saved = execution.save()
        for each in saved:
            view.line("Saved", f"{each.name} to {' and '.join(each.folders)}")
    if (kept := execution.finish()) and not args.local:
        view.line("Kept", ", ".join(kept))
    _note_destinations(report, names, done=[each.name for each in execution.remaining])
    if execution.errors:
        raise _failure(execution.errors, moved=bool(report["runs"] or report["bytes"]))


def _show_routes(plan: PlanReport, view: JobView) -> None:
    routes = plan.analysis.routes
    for route in routes[:_ROUTES_SHOWN]:
        view.line("Route", f"{describe_route(route)} ({format_size(route.size)})")
    if len(routes) > _ROUTES_SHOWN:
        view.line("", f"and {len(routes) - _ROUTES_SHOWN} more: see `tensorway plan`")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _casts(problem: JobProblem) -> str:
    """Says which casts and quantising came between the source and what `--verify` compared."""
    changed = [
        (name, tensor)
        for each in problem.destinations
        for name, tensor in problem.layouts[each.name].tensors.items()
        if name in problem.tensors and tensor.dtype != problem.tensors[name].dtype
    ]
    steps = {
        "the cast of": [(name, x.dtype.name) for name, x in changed if not x.format],
        "quantising": [(name, x.format.name) for name, x in changed if x.format],
    }
    said = []
    for step, results in steps.items():
        if results:
            count = _counted(len({name for name, _ in results}), "tensor")
            said.append(f"{step} {count} to {' or '.join(sorted({to for _, to in results}))}")
    return f", after {' and '.join(said)}" if said else ""


def _load(problem: JobProblem, execution: JobExecution, view: JobView) -> None:
    source = problem.source
    what = source.spec.load or source.name
    started = time.perf_counter()
    with view.busy(f"Loading {what}"):
        execution.load()
    if source.devices:
        tensors = _counted(len(problem.tensors), "tensor")
        took = format_seconds(time.perf_counter() - started)
        view.line(
            "Loaded", f"{what}: {tensors} on {_counted(len(source.devices), 'device')} in {took}"
        )


def _copy(
    execution: JobExecution, args: argparse.Namespace, view: JobView, label: str, total: int
) -> None:
    report = args.report
    with view.bar(label, total) as show:
        started = time.perf_counter()

        def show_progress(written: int, _total: int) -> None:
            show(written, format_speed(written / (time.perf_counter() - started)))

        seconds, result = execution.copy(args.verify, args.timeout, show_progress)
        speed = f"in {format_seconds(seconds)}, {format_speed(result.bytes / seconds)}"
        show(result.bytes, speed if execution.remaining else "failed")
    view.warn(result.warnings)
    if not report["runs"]:
        report["planning_seconds"] = result.planning_seconds
    if execution.remaining:
        report["runs"].append(seconds)
    report["bytes"] = result.bytes
    report["traffic"] = [
        {"from": hop.sender, "to": hop.receiver, "network": hop.network, "bytes": hop.bytes}
        for hop in result.traffic
    ]
    if report["verified"] is not False:
        report["verified"] = result.verified


def _note_destinations(report: dict[str, Any], names: list[str], done: Iterable[str]) -> None:
    states = dict.fromkeys(names, "failed") | dict.fromkeys(done, "done")
    report["destinations"] = [{"name": name, "state": state} for name, state in states.items()]


def _failure(errors: dict[str, TensorwayError], moved: bool) -> TensorwayError:
    """Combines the destinations' errors into one.

    It is an InputError, for exit status 2, only if they all are and no byte has moved.
    """
    by_cause: dict[str, list[str]] = {}
    for name, error in errors.items():
        by_cause.setdefault(str(error), []).append(name)
    message = "\n".join(f"{listed(names)} failed: {cause}" for cause, names in by_cause.items())
    refused = not moved and all(isinstance(error, InputError) for error in errors.values())
    return InputError(message) if refused else TensorwayError(message)
