"""The coordinator survives requests that are repeated, cancelled, too many, or that raise."""

import contextlib
import queue
import sys
import time

import grpc
import pytest

import tensorway as tw
from rigs.faults import (
    DEADLINE,
    PAIR,
    FaultyCluster,
    fails,
    unreadable,
    wait_until_copying,
    weights,
)
from rigs.planner.builders import node
from rigs.sets import WAIT, waits_for
from tensorway.client.rpc.requests import build_copy
from tensorway.core.limits import MAX_PENDING_PULLS, MAX_PENDING_REQUESTS
from tensorway.core.system.access import Credentials
from tensorway.core.system.address import Address
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.values import encode_node
from tensorway.protos.coordinator_pb2_grpc import CoordinatorStub
from tensorway.protos.requests_pb2 import Request
from tensorway.protos.streams.grpc_channels import open_channel


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("coordinator")
    (folder / "sitecustomize.py").write_text(
        "import sys\nif 'coordinator' in sys.orig_argv:\n    import tests.faults.sabotage\n"
    )
    # These registers are so small that a chunk of 256 bytes needs all of them.
    text = "registers: {count: 1, size: 256}" + PAIR
    with FaultyCluster(folder, text, env={"PYTHONPATH": str(folder)}) as cluster:
        yield cluster


@pytest.fixture
def stub(rig):
    with open_channel(Address.parse(rig.coordinator), Credentials()) as channel:
        yield CoordinatorStub(channel)


@contextlib.contextmanager
def stream(method):
    """Gives a function that sends a batch, and the commands that come back."""
    batches = queue.SimpleQueue()
    call = method(iter(batches.get, None), timeout=WAIT)
    try:
        yield batches.put, (command for batch in call for command in batch.commands)
    finally:
        batches.put(None)
        call.cancel()


def test_a_repeated_request_is_one_transfer_with_one_result(rig, stub):
    policy, rollout = rig.group("trainer", "policy"), rig.group("trainer", "rollout")
    copy = pb.Report(request=Request(id=7, copy=build_copy(policy.name, [rollout.name], 1)))
    with stream(stub.Session) as (send, commands):
        send(pb.Upstream(reports=[copy, copy]))
        policy.write(1, weights(1))
        first = next(commands).reply
        policy.write(2, weights(2))
        send(pb.Upstream(reports=[copy]))
        assert next(commands).reply == first
    assert first.result.bytes == weights(1)["w"].nbytes
    assert [each["source"] for each in rig.status()["transfers"]].count(policy.name) == 1
    rollout.check(1, weights(1))


def test_onboarding_again_replaces_the_old_stream_whose_messages_then_change_nothing(rig, stub):
    request = pb.OnboardNodeAgentRequest(node=encode_node(node("visitor")), incarnation=1)
    old, new = (stub.OnboardNodeAgent(request, timeout=WAIT).link for _ in range(2))
    with stream(stub.Link) as (send, commands), pytest.raises(grpc.RpcError, match="onboard again"):
        send(pb.Upstream(link=old, reports=[pb.Report(draining=True)]))
        next(commands)
    with stream(stub.Link) as (send, commands):
        send(pb.Upstream(link=new, reports=[pb.Report(request=Request(id=1, topology=True))]))
        assert [each.name for each in next(commands).reply.topology.nodes].count("visitor") == 1


def test_cancelling_frees_the_registers(rig):
    policy = rig.group("trainer", "policy", version=1)
    first, second = rig.group("serve", "first"), rig.group("serve", "second")
    (running,) = first.start_pull(policy, hints=tw.Hints(chunk_size=32))
    wait_until_copying(running, first.arrays[0]["w"])
    (parked,) = second.start_pull(policy, hints=tw.Hints(chunk_size=256))
    waits_for(parked, "registers")
    running.cancel()
    fails(running, "cancelled")
    unreadable(first.handles[0])
    parked.wait(WAIT)
    second.check(1, weights(1))


def test_cancelling_one_replicas_pull_does_not_fail_the_broadcast_that_it_shared(rig):
    policy = rig.group("trainer", "policy")
    leaver, stayer = rig.group("serve", "leaver"), rig.group("serve", "stayer")
    pulls = [group.start_pull(policy, version=1)[0] for group in (leaver, stayer)]
    waits_for(pulls[1], "has not written")
    policy.write(1, weights(1))
    wait_until_copying(pulls[0], leaver.arrays[0]["w"], stayer.arrays[0]["w"])
    pulls[0].cancel()
    pulls[1].wait(WAIT)
    stayer.check(1, weights(1))


def test_an_exception_in_a_task_never_ends_the_executor(rig):
    policy = rig.group("trainer", "policy", version=1)
    with pytest.raises(tw.TensorwayError, match="sabotaged"):
        rig.group("trainer", "explodes-in-attaching")
    fails(rig.group("trainer", "explodes-in-planning").start_pull(policy)[0], "sabotaged")
    rollout = rig.group("trainer", "explodes-in-scheduling")
    rollout.pull(policy)
    rollout.check(1, weights(1))
    assert rig.process().log.read_text().count("RuntimeError: sabotaged") == 3


def test_a_long_plan_is_not_taken_for_a_death(rig, stub):
    policy, rollout = rig.group("trainer", "policy", version=1), rig.group("trainer", "takes-long")
    before = len(rig.process().log.read_text())
    (pull,) = rollout.start_pull(policy)
    time.sleep(0.1)
    request = pb.OnboardNodeAgentRequest(node=encode_node(node("latecomer")), incarnation=1)
    link = stub.OnboardNodeAgent(request, timeout=WAIT).link
    with stream(stub.Link) as (send, commands):
        send(pb.Upstream(link=link, reports=[pb.Report(heartbeat=pb.Heartbeat())]))
        assert next(commands).HasField("heartbeat")
        pull.wait(WAIT)
        assert "silent" not in rig.process().log.read_text()[before:]
    rollout.check(1, weights(1))


def test_a_client_that_holds_the_gil_is_not_taken_for_frozen(rig):
    policy, rollout = rig.group("trainer", "policy", version=1), rig.group("trainer", "rollout")
    (pull,) = rollout.start_pull(policy, version=2)
    interval, until = sys.getswitchinterval(), time.monotonic() + DEADLINE
    sys.setswitchinterval(WAIT)
    try:
        while time.monotonic() < until:
            pass
    finally:
        sys.setswitchinterval(interval)
    policy.write(2, weights(2))
    assert pull.wait(WAIT).version == 2


def test_past_the_bound_on_pulls_one_is_refused_and_the_rest_stand(rig):
    policy, rollout = rig.group("trainer", "policy"), rig.group("trainer", "rollout")
    pulls = [rollout.start_pull(policy)[0] for _ in range(MAX_PENDING_PULLS + 1)]
    fails(pulls.pop(), "MAX_PENDING_PULLS")
    policy.write(1, weights(1))
    assert {pull.wait(WAIT).version for pull in pulls} == {1}


def test_past_the_bound_on_requests_one_is_refused_and_the_history_stays_short(tmp_path):
    with FaultyCluster(tmp_path, "nodes: {trainer: {devices: [cpu:0]}}", deadline=10) as rig:
        client = rig.client("trainer")
        copies = [client.copy("absent", "nowhere") for _ in range(MAX_PENDING_REQUESTS + 1)]
        fails(copies.pop(), "the agent is at its limit MAX_PENDING_REQUESTS")
        with rig.control() as control:
            while len(control.status()["transfers"]) < MAX_PENDING_REQUESTS:
                assert not copies[0].done()
            fails(control.copy("absent", ["nowhere"]), "coordinator", "MAX_PENDING_REQUESTS")
            client.close()
            assert len(control.status()["transfers"]) == 64
        assert "lost" not in rig.process().log.read_text()
