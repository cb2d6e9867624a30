"""Turns a job into the planner's input, and plans it, for `submit` and `plan`.

It reads only the headers of a checkpoint, and changes nothing in the cluster.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tensorway.cli.jobs.agent_calls import JobCalls
from tensorway.cli.jobs.quantizing import with_views
from tensorway.cli.jobs.revisions import Revisions
from tensorway.cli.views.plan_report import PlanReport, build_report
from tensorway.core.cluster.declared import Cluster
from tensorway.core.cluster.topology import Device, Topology
from tensorway.core.errors import InputError, listed
from tensorway.core.plans.problem import CopyProblem, Hints
from tensorway.core.tensors.layout import Holding, RankLayout, SetLayout
from tensorway.formats.checkpoints.checkpoint import Checkpoint
from tensorway.formats.checkpoints.data_dir import DataDir
from tensorway.formats.config.dtype_rules import rounding_warning
from tensorway.formats.config.job import Job, matches
from tensorway.formats.config.job_sets import (
    JobSet,
    check_stored,
    expand,
    lay_out,
    rereading_warning,
)
from tensorway.formats.config.value import suggestion
from tensorway.protos import jobs_pb2 as pb
from tensorway.protos.convert.layouts import decode_rank_layout

if TYPE_CHECKING:
    from tensorway.client.control import CoordinatorSession

_RELAY_WAIT_SECONDS = 3.0


@dataclass(frozen=True)
class JobProblem:
    """A job with its sets and their layouts worked out for one topology."""

    topology: Topology
    source: JobSet
    destinations: list[JobSet]
    layouts: dict[str, SetLayout]
    hints: Hints
    revisions: Revisions
    warnings: list[str]

    @property
    def tensors(self) -> Mapping[str, Holding]:
        """The source's tensors."""
        return self.layouts[self.source.name].tensors

    @property
    def new_sets(self) -> list[JobSet]:
        """The sets that the job creates, as opposed to those that are already attached."""
        return [each for each in (self.source, *self.destinations) if each.devices]

    @property
    def copy(self) -> CopyProblem:
        destinations = tuple(self.layouts[each.name] for each in self.destinations)
        source = self.layouts[self.source.name]
        return with_views(CopyProblem((source,), destinations, hints=self.hints))


def plan_offline(job: Job, cluster: Cluster) -> tuple[JobProblem, PlanReport]:
    """Plans for a cluster file, with no daemon. The checkpoint is read from this machine."""

    def inspect(path: str, nodes: list[str]) -> dict[str, RankLayout]:
        return dict.fromkeys(nodes, Checkpoint(path, DataDir()).stored())

    def describe(name: str) -> SetLayout:
        raise InputError(f"{name!r} has only a name, so only --coordinator knows its layout")

    problem = _problem(job, _assume_devices(cluster, job), Revisions(None), inspect, describe)
    return problem, build_report(problem.topology, problem.copy)


def plan_on_cluster(
    job: Job, control: "CoordinatorSession", calls: JobCalls, wait: float
) -> tuple[JobProblem, PlanReport]:
    """Plans for a running cluster, after waiting up to `wait` seconds for the job's nodes."""

    def inspect(path: str, nodes: list[str]) -> dict[str, RankLayout]:
        request = pb.Request(inspect=pb.Inspect(path=path, tensors=True, timeout=calls.timeout))
        replies = calls.ask(dict.fromkeys(nodes, request))
        if len({reply.save_id for reply in replies.values()}) > 1:
            raise InputError("its nodes see files of different saves")
        return {node: decode_rank_layout(reply.stored) for node, reply in replies.items()}

    deadline = time.monotonic() + wait
    topology = _wait_until(control, deadline, lambda ready: _has_nodes_of(job, ready))
    warnings = _check_lost_nodes(job, control)
    problem = _problem(job, topology, Revisions(calls), inspect, control.describe)
    problem.warnings.extend(warnings)
    while True:
        try:
            return problem, build_report(problem.topology, problem.copy)
        except InputError:
            # The plan may need a relay whose agent is still starting. A job does not name its
            # relays, so wait briefly for any new node, and plan again if one comes.
            known = problem.topology.by_name.keys()
            relay_deadline = min(deadline, time.monotonic() + _RELAY_WAIT_SECONDS)
            topology = _wait_until(control, relay_deadline, known.__lt__)
            if not known < topology.by_name.keys():
                raise
            problem = replace(problem, topology=topology)


def _problem(
    job: Job,
    topology: Topology,
    revisions: Revisions,
    inspect: Callable[[str, list[str]], dict[str, RankLayout]],
    describe: Callable[[str], SetLayout],
) -> JobProblem:
    """Works out the layout of every set.

    `inspect` returns what the source's files hold on each node, and `describe` returns the layout
    of a set that is already attached.
    """
    sets = expand(job, topology)
    _check_hints(job.hints, topology)
    source, *destinations = sets
    attached = {}
    for each in sets:
        if not each.devices:
            with each.spec.location.locating_errors():
                attached[each.name] = describe(each.name)
    stored: dict[str, RankLayout] = {}
    tensors: Mapping[str, Holding] = source.spec.tensors
    if source.spec.load:
        with source.spec.fields["load"].locating_errors():
            stored = inspect(revisions.pinned(source.spec.load, source.nodes), source.nodes)
        tensors = {name: held for files in stored.values() for name, held in files.items()}
    elif not source.devices:
        tensors = attached[source.name].tensors
    layouts = attached | lay_out(sets, tensors)
    if stored:
        with source.spec.fields["load"].locating_errors():
            check_stored(layouts[source.name], stored)
    found = [rounding_warning(tensors, each.dtype_rules) for each in job.destinations]
    found.append(rereading_warning(source.spec, layouts[source.name]))
    warnings = [warning for warning in found if warning]
    return JobProblem(topology, source, destinations, layouts, job.hints, revisions, warnings)


def _check_hints(hints: Hints, topology: Topology) -> None:
    networks = sorted({member.network for node in topology.nodes for member in node.networks})
    _check_known("force_relays", hints.force_relays, list(topology.by_name), "node")
    _check_known("forbid_relays", hints.forbid_relays, list(topology.by_name), "node")
    _check_known("only_networks", hints.only_networks, networks, "network")


def _check_known(hint: str, names: Iterable[str], known: list[str], what: str) -> None:
    for name in names:
        if name not in known:
            advice = suggestion(name, known, f"{what}s")
            raise InputError(f"hint {hint}: unknown {what} {name!r}: {advice}")


def _wait_until(
    control: "CoordinatorSession", deadline: float, enough: Callable[[Set[str]], bool]
) -> Topology:
    """Returns the topology once `enough` accepts the ready nodes' names, or at the deadline."""
    while True:
        topology = control.topology()
        if enough(topology.by_name.keys()) or time.monotonic() >= deadline:
            return topology
        time.sleep(0.1)


def _has_nodes_of(job: Job, ready: Set[str]) -> bool:
    matched = all(any(matches(node, glob) for node in ready) for glob in job.node_globs)
    return matched and job.named_nodes <= ready


def _check_lost_nodes(job: Job, control: "CoordinatorSession") -> list[str]:
    """Refuses a job that names a lost node. Returns a warning if a glob matches any."""
    lost = [node["name"] for node in control.status()["nodes"] if node["state"] == "lost"]
    if needed := [node for node in lost if node in job.named_nodes]:
        raise InputError(f"the job needs {listed(needed)}, whose agent is lost")
    skipped = [node for node in lost if any(matches(node, x) for x in job.node_globs)]
    return [f"no replica on lost nodes {listed(skipped)}"] if skipped else []


def _assume_devices(cluster: Cluster, job: Job) -> Topology:
    """Gives each node that lists no devices those that the job names for it, or else cpu:0.

    Its agent would discover them, but an offline plan has no agent to ask.
    """
    named: dict[str, dict[str, None]] = {}
    for spec in (job.source, *job.destinations):
        for node, device in spec.devices:
            matching = (n for n in cluster.topology.by_name for g in spec.nodes if matches(n, g))
            for each in [node] if node else matching:
                named.setdefault(each, {})[device] = None
    nodes = []
    for declared in cluster.topology.nodes:
        names = named.get(declared.name, ["cpu:0"])
        assumed = tuple(Device(name, cluster.registers_of(declared.name, name)) for name in names)
        nodes.append(replace(declared, devices=declared.devices or assumed).on_paper())
    return replace(cluster.topology, nodes=tuple(nodes))
