"""Carries out a planned job, by sending requests to the agents and the coordinator.

`submit` calls `check`, `load`, `copy`, `save` and `finish`, in that order.
"""

import secrets
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tensorway.cli.jobs.agent_calls import JobCalls, parts_by_node
from tensorway.cli.jobs.problem import JobProblem
from tensorway.client import CopyResult, Transfer, TransferWarning
from tensorway.client.control import CoordinatorSession
from tensorway.core.errors import InputError, TensorwayError, WaitTimeoutError, listed
from tensorway.core.release import FIRST_RELEASE, QUANTIZE, Release, require_feature
from tensorway.core.units import format_size
from tensorway.formats.checkpoints.companions import MODEL, first_companions
from tensorway.formats.checkpoints.quantized import with_quantization_config
from tensorway.formats.config.dtype_rules import model_dtype
from tensorway.formats.config.job import SetSpec
from tensorway.formats.config.job_sets import JobSet
from tensorway.protos import jobs_pb2 as pb
from tensorway.protos.values_pb2 import Names

_PROGRESS_SECONDS = 0.1


class JobExecution:
    """One job in progress. A destination that fails is noted in `errors`, and the others go on."""

    def __init__(self, problem: JobProblem, control: CoordinatorSession, calls: JobCalls) -> None:
        self.errors: dict[str, TensorwayError] = {}
        self.warnings: list[str] = []
        self._problem = problem
        self._control = control
        self._calls = calls
        self._companions: dict[str, Mapping[str, bytes]] = {}
        # Equal replicas may save to the same folder, so they must have the same save id.
        save_ids = {(each.spec, each.mesh): secrets.token_hex(8) for each in problem.new_sets}
        self._parts = {
            each.name: self._describe(each, save_ids[each.spec, each.mesh])
            for each in problem.new_sets
        }

    @property
    def remaining(self) -> list[JobSet]:
        """The destinations that have not failed."""
        return [each for each in self._problem.destinations if each.name not in self.errors]

    def check(self) -> None:
        """Raises now, before anything is loaded, for whatever a node would refuse later."""
        status = self._control.status()
        self._check_can_quantize(status["nodes"])
        attached = {each["name"] for each in status["sets"]}
        for each in self._problem.new_sets:
            if each.name in attached:
                raise each.spec.fields["name"].error(
                    f"a set named {each.name!r} is already attached: use it by its name alone, "
                    "or free it with `tensorway release`"
                )
        models = [each for each in self._problem.new_sets if each.save_model]
        self._read_companions(models)
        requests = self._by_node(self._problem.new_sets)
        replies = self._calls.ask({node: pb.Request(check=sets) for node, sets in requests.items()})
        self._check_memory(replies)
        for each in models:
            if not replies[each.nodes[0]].saves_all_companions:
                self._prepare_for_first_release(each)

    def load(self) -> None:
        """Creates the job's sets and fills the source. It raises only if a source node fails."""
        requests = self._by_node(self._problem.new_sets)
        replies = self._calls.ask_each({node: pb.Request(create=x) for node, x in requests.items()})
        for node in self._problem.source.nodes:
            if isinstance(reply := replies[node], TensorwayError):
                raise reply
        self._note_failures(self._problem.destinations, replies)

    def copy(
        self, verify: bool, timeout: float, show: Callable[[int, int], None]
    ) -> tuple[float, CopyResult]:
        """Copies once. Returns the seconds from the request to the last byte, and the result."""
        names = [each.name for each in self.remaining]
        started = time.perf_counter()
        transfer = self._control.copy(
            self._problem.source.name, names, hints=self._problem.hints, verify=verify
        )
        try:
            # The command shows the result's warnings in its own way.
            with warnings.catch_warnings(action="ignore", category=TransferWarning):
                _wait_with_progress(transfer, timeout, show)
        finally:
            if not transfer.done():
                transfer.cancel()
        seconds = time.perf_counter() - started
        result = transfer.result
        self.errors |= {name: error for name, error in result.destinations.items() if error}
        return seconds - result.verify_seconds, result

    def save(self) -> list[JobSet]:
        """Saves the sets that ask for it, and returns those that succeeded.

        No file is replaced until all the files of its set are written on every node. Files left
        from an earlier save are removed last.
        """
        candidates = (self._problem.source, *self.remaining)
        saving = [each for each in candidates if each.folders]
        # A request carries one model's companions, and a quantised model has a config of its own.
        kinds = {x.name: (x.spec.config_from, x.spec.quantize_rules and x.spec) for x in saving}
        for kind in dict.fromkeys(kinds.values()):
            group = [each for each in saving if kinds[each.name] == kind]
            requests = self._by_node(group)
            for each in group:
                requests[each.nodes[0]].companions.update(self._companions.get(each.name, {}))
            self._ask_nodes(
                group, {node: pb.Request(stage=sets) for node, sets in requests.items()}
            )
        for action in ("commit", "prune"):
            saving = [each for each in saving if each.name not in self.errors]
            names = {
                node: Names(names=[part.name for part in sets.sets])
                for node, sets in self._by_node(saving).items()
            }
            self._ask_nodes(saving, {node: pb.Request(**{action: x}) for node, x in names.items()})  # type: ignore[arg-type]
        return [each for each in saving if each.name not in self.errors]

    def finish(self) -> list[str]:
        """Frees the job's sets except those with `keep`, and returns the names of those.

        If every destination has failed, nothing is kept.
        """
        remaining = self.remaining
        keep = [each for each in (self._problem.source, *remaining) if remaining and each.spec.keep]
        self._note_failures(keep, self._calls.finish([each.name for each in keep]))
        return [each.name for each in keep if each.name not in self.errors]

    def _describe(self, job_set: JobSet, save_id: str) -> dict[str, pb.Set]:
        spec = job_set.spec
        template = pb.Set(save=job_set.save, save_model=job_set.save_model, save_id=save_id)
        if job_set.save_model:
            template.cast = model_dtype(self._problem.tensors, spec.dtype_rules) or 0
        if spec.load:
            template.load = self._problem.revisions.pinned(spec.load, job_set.nodes)
        elif spec.tensors:
            template.pattern = True
        return parts_by_node(self._problem.layouts[job_set.name], self._problem.topology, template)

    def _by_node(self, sets: Iterable[JobSet]) -> dict[str, pb.Sets]:
        requests: dict[str, pb.Sets] = {}
        for each in sets:
            for node, part in self._parts[each.name].items():
                requests.setdefault(node, pb.Sets()).sets.append(part)
        return requests

    def _ask_nodes(self, sets: list[JobSet], requests: dict[str, pb.Request]) -> None:
        self._note_failures(sets, self._calls.ask_each(requests))

    def _note_failures(
        self, sets: list[JobSet], replies: dict[str, pb.Reply | TensorwayError]
    ) -> None:
        for each in sets:
            for node in each.nodes:
                if isinstance(reply := replies[node], TensorwayError):
                    self.errors.setdefault(each.name, TensorwayError(str(reply)))

    def _check_can_quantize(self, nodes: list[dict[str, Any]]) -> None:
        problem = self._problem
        releases = {
            node["name"]: Release(
                node.get("release", FIRST_RELEASE.number), frozenset(node.get("features", ()))
            )
            for node in nodes
        }
        for each in problem.destinations:
            layouts = [problem.layouts[name] for name in (each.name, problem.source.name)]
            if any(tensor.format for tensor in layouts[0].tensors.values()):
                used = {x.node: releases[x.node] for layout in layouts for x in layout.devices}
                require_feature(used, QUANTIZE, f"quantising {each.name}")

    def _check_memory(self, replies: dict[str, pb.Reply]) -> None:
        needed: Counter[str] = Counter()
        for each in self._problem.new_sets:
            layout = self._problem.layouts[each.name]
            for device, rank in zip(layout.devices, layout.ranks, strict=True):
                needed[replies[device.node].machine] += 0 if device.is_gpu else rank.nbytes
        for node, reply in replies.items():
            if needed[reply.machine] > reply.available_memory:
                raise InputError(
                    f"the job needs {format_size(needed[reply.machine])} of memory on the machine "
                    f"or in the container of node {node!r}, which has "
                    f"{format_size(reply.available_memory)} available"
                )

    def _read_companions(self, models: list[JobSet]) -> None:
        read: dict[SetSpec, pb.Reply] = {}
        for each in models:
            spec, source = each.spec, self._problem.source
            if spec not in read:
                node = (each if spec.config_from else source).nodes[0]
                read[spec] = self._ask_for_companions(spec, node)
            reply = read[spec]
            with spec.fields["save_model"].locating_errors():
                tensors = self._problem.layouts[each.name].tensors
                self._companions[each.name] = with_quantization_config(reply.companions, tensors)
            (part,) = self._parts[each.name].values()
            part.weights_name = reply.weights_name
            part.companion_names.extend(reply.companions)

    def _ask_for_companions(self, spec: SetSpec, node: str) -> pb.Reply:
        path = spec.config_from or self._problem.source.spec.load
        pinned = self._problem.revisions.pinned(path, [node])
        asked = pb.Inspect(
            path=pinned, companions=True, all_companions=True, timeout=self._calls.timeout
        )
        with spec.fields.get("config_from", spec.fields["save_model"]).locating_errors():
            reply = self._calls.ask({node: pb.Request(inspect=asked)})[node]
        if not reply.weights_name:
            # That release reads an adapter's config, but not the weights that must go with it.
            files = first_companions(MODEL, reply.companions)
            reply = pb.Reply(weights_name=MODEL, companions=files)
            self.warnings.append(
                f"node {node!r} runs release 0.1.0, which reads only the config and the common "
                f"tokenizer files of {path}, and no adapter"
            )
        if reply.left_out:
            self.warnings.append(f"save_model does not copy {listed(reply.left_out)} from {path}")
        return reply

    def _prepare_for_first_release(self, model: JobSet) -> None:
        """Leaves out what the model's agent would refuse, and warns of what it will not do."""
        ((node, part),) = self._parts[model.name].items()
        files = self._companions[model.name]
        with model.spec.fields["save_model"].locating_errors():
            self._companions[model.name] = first_companions(part.weights_name, files)
        left_out = sorted(files.keys() - self._companions[model.name].keys())
        self.warnings.append(
            f"node {node!r} runs release 0.1.0, which leaves an earlier model's files in "
            f"{model.save_model}" + (f", and cannot save {listed(left_out)}" if left_out else "")
        )


def _wait_with_progress(
    transfer: Transfer, timeout: float, show: Callable[[int, int], None]
) -> None:
    deadline = time.monotonic() + timeout
    while not transfer.done():
        try:
            transfer.wait(_PROGRESS_SECONDS)
        except WaitTimeoutError as waiting:
            if time.monotonic() > deadline:
                raise TensorwayError(f"the copy took over {timeout:g} s: {waiting}") from None
            show(*transfer.progress())
        except TensorwayError:
            return  # The result says which destinations failed.
