"""One failure makes its neighbours fail too, but a retry must avoid only the original cause."""

import asyncio
from unittest import mock

from tensorway.coordinator.faults import blame, stuck_links
from tensorway.core.deadlines import Deadlines
from tensorway.core.errors import CancelledError, LinkError, TensorwayError
from tensorway.nodeagent.runs.attempt import LocalAttempt
from tensorway.protos.coordinator_pb2 import Prepare
from tensorway.protos.runs_pb2 import RunProgress


def broken(**peers):
    return {node: LinkError(f"lost {peer}", peer) for node, peer in peers.items()}


def test_echoes_lead_back_to_the_link_that_broke():
    errors = broken(leaf="source", source="relay", bystander="other")
    assert blame({}, errors, {}, "leaf").links == {("source", "relay")}


def test_the_echoes_of_a_cancel_blame_nothing():
    assert blame({}, broken(leaf="source"), {}, None) is None


def test_a_nodes_own_error_clears_its_links():
    died = TensorwayError("the worker died")
    fault = blame({}, broken(leaf="relay") | {"relay": died}, {}, "leaf")
    assert (fault.error, fault.links) == (died, frozenset())


def test_a_relay_reports_its_dead_worker_even_if_the_abort_came_first():
    async def lose_worker():
        attempt = LocalAttempt(Prepare(), [], [], Deadlines(), lambda _, end: reports.append(end))
        attempt.running[worker := mock.Mock()] = RunProgress()
        attempt.abort(CancelledError("the coordinator ended the attempt"))
        attempt.worker_lost(worker, TensorwayError("the worker died"))

    reports = []
    asyncio.run(lose_worker())
    assert [report.error.message for report in reports] == ["the worker died"]


def test_a_link_is_stuck_if_both_ends_wait_or_the_sender_has_finished():
    chain = {"source": {"relay"}, "relay": {"source"}, "leaf": {"relay"}}
    assert stuck_links(chain) == {("source", "relay"), ("relay", "source")}
    assert stuck_links({"relay": {"source"}, "leaf": {"relay"}}) == {("relay", "source")}
