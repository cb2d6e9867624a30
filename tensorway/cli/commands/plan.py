"""`tensorway plan` shows how a job would be routed. It loads and moves no tensor."""

import argparse
import json
import os

from tensorway.cli import options
from tensorway.cli.jobs import options as job_options
from tensorway.cli.jobs.agent_calls import JobCalls
from tensorway.cli.jobs.problem import plan_offline, plan_on_cluster
from tensorway.cli.views.job import JobView
from tensorway.cli.views.plan_report import print_report
from tensorway.formats.checkpoints.data_dir import DataDir
from tensorway.formats.checkpoints.output import OutputFolder, check_output
from tensorway.formats.config.cluster import load_cluster


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    options.add_coordinator(where)
    where.add_argument(
        "--cluster", metavar="CLUSTER", help="plan for this cluster file, with no daemons"
    )
    parser.add_argument("--html", metavar="FILE", help="also write the plan as one web page")
    job_options.add_job(parser)


def run(args: argparse.Namespace) -> int:
    job = job_options.job_of(args)
    view = JobView(args.json)
    if args.html:
        folder, name = os.path.split(DataDir().resolve(args.html))
        check_output(folder, DataDir(), [name], 0)
    with view.busy("Planning"):
        if args.cluster is not None:
            problem, report = plan_offline(job, load_cluster(args.cluster))
        else:
            options.coordinator_of(args, "--cluster CLUSTER")
            with options.connect(args) as control, JobCalls(control, args.timeout) as calls:
                problem, report = plan_on_cluster(job, control, calls, args.wait)
    view.warn([*problem.warnings, *problem.revisions.warnings])
    view.revisions(problem.revisions.resolved)
    if args.html:
        from tensorway.cli.views.plan_html import render_html

        _write_page(folder, name, render_html(report))
    if args.json:
        more = {"revisions": problem.revisions.resolved, "warnings": view.warnings}
        print(json.dumps(report.json() | more))
    else:
        print_report(report, view.console)
    return 0


def _write_page(folder: str, name: str, page: str) -> None:
    output = OutputFolder(folder, DataDir())
    try:
        output.write(name, [page.encode()])
        output.commit()
    finally:
        output.close()
