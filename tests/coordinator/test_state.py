"""Drives the coordinator task by task, with no thread, socket or agent."""

import itertools
import time
from concurrent.futures import Future

import pytest

from tensorway.coordinator.resolve.readiness import Readiness
from tensorway.coordinator.state import CoordinatorState
from tensorway.coordinator.tasks import Leave, Onboard, Reports, Tick
from tensorway.core.cluster.registers import RegisterSet
from tensorway.core.cluster.topology import Device, Membership, Node, Uplink
from tensorway.core.deadlines import Deadlines
from tensorway.core.release import FEATURES, RELEASE
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.layout import Holding, RankLayout
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.layouts import encode_rank_layout
from tensorway.protos.convert.values import encode_node, encode_uplink
from tensorway.protos.requests_pb2 import Copy, Request, Selection, Tag
from tensorway.protos.runs_pb2 import Finished, RunProgress

LAYOUT = encode_rank_layout(RankLayout.of({"w": Holding(DType.float32, (4,), (Box.whole((4,)),))}))
BYTES = 16
DEADLINE = 10.0
IDS = itertools.count(1)


class FakeAgent:
    """Stands for a `Peer`, and keeps the commands that it is sent."""

    def __init__(self, state, name, device="cpu:0", nccl="", network="lan", uplinks=()):
        self.state, self.node, self.link = state, name, next(IDS)
        self.commands, self.expelled, self.heard_at, self.ranks = [], "", 0.0, {}
        self.device = device
        devices = (Device(device, RegisterSet.uniform(4, 1 << 20)),)
        request = pb.OnboardNodeAgentRequest(
            node=encode_node(Node(name, devices, (Membership(network, 1e9),), nccl=nccl)),
            ports=pb.Ports(ports={device: 1}),
            release=RELEASE,
            features=FEATURES,
            uplinks=map(encode_uplink, uplinks),
        )
        state.execute(Onboard(self, request, done := Future()))
        done.result(0)

    def send(self, command):
        self.commands.append(command)

    def report(self, *reports, **fields):
        self.state.execute(Reports(self, reports or [pb.Report(**fields)]))
        self.state.schedule()

    def take(self, kind):
        taken = [getattr(each, kind) for each in self.commands if each.HasField(kind)]
        self.commands = [each for each in self.commands if not each.HasField(kind)]
        return taken

    def attaching(self, name, versioned=True, **options):
        self.ranks[name] = state = next(IDS)
        rank = pb.Rank(
            set=name, world_size=1, device=self.device, versioned=versioned, layout=LAYOUT
        )
        rank.MergeFrom(pb.Rank(state=pb.RankState(attachment=state), **options))
        return pb.Report(attach=rank)

    def attach(self, name, **options):
        self.report(self.attaching(name, **options))

    def hold(self, name, *numbers):
        versions = [pb.Version(origin=name, number=number) for number in numbers]
        self.report(state=pb.RankState(attachment=self.ranks[name], versions=versions))

    def copy(self, source, destination, **options):
        copy = Copy(
            source=Selection(set=source), destinations=[Selection(set=destination)], **options
        )
        self.report(request=Request(id=next(IDS), copy=copy))

    def errors(self):
        """The error of each copy that has been answered, or "" if it succeeded."""
        return [reply.result.destinations[0].error.message for reply in self.take("reply")]


@pytest.fixture
def agents():
    state = CoordinatorState(Deadlines(DEADLINE), (), lambda _: None)
    yield FakeAgent(state, "a"), FakeAgent(state, "b")
    state.close()


@pytest.fixture
def attempt(agents):
    """The id of an attempt from `policy` on a to `replica` on b, which has just been prepared."""
    a, b = agents
    a.attach("policy")
    b.attach("replica")
    a.hold("policy", 1)
    b.copy("policy", "replica")
    return b.take("prepare")[0].run.attempt


def run(agents, attempt, written=BYTES):
    a, b = agents
    for agent in agents:
        agent.report(prepared=pb.Prepared(attempt=attempt))
    a.report(finished=Finished(attempt=attempt))
    b.report(finished=Finished(attempt=attempt, written=written))


def tick(agent, seconds):
    agent.state.execute(Tick(time.monotonic() + seconds))
    agent.state.schedule()


def test_a_waiting_delivery_is_looked_at_only_when_what_it_waits_for_happens(agents, monkeypatch):
    a, b = agents
    a.attach("policy")
    a.attach("prefill", versioned=False)
    b.attach("decode", versioned=False)
    for number in range(20):
        b.attach(f"replica-{number}")
        b.copy("policy", f"replica-{number}", min_version=5)
        b.copy("prefill", "decode", tag=f"t{number}", when_ready=True)
    looked_at, assess = [], Readiness.assess
    monkeypatch.setattr(Readiness, "assess", lambda *both: looked_at.append(1) or assess(*both))
    a.attach("other")
    a.hold("other", 9)
    a.hold("policy", 4)
    tick(a, 100)
    assert not looked_at
    a.report(request=Request(ready=Tag(set="prefill", tag="t3")))
    assert len(looked_at) == len(b.take("prepare")) == 1
    a.hold("policy", 5)
    assert [len(prepare.destinations) for prepare in b.take("prepare")] == [20]


def test_nothing_is_committed_unless_the_bytes_written_are_the_plans(agents, attempt):
    run(agents, attempt, BYTES - 4)
    assert not agents[1].take("commit")
    assert agents[1].errors() == ["the workers wrote 12 bytes, but the plan has 16"]


@pytest.mark.parametrize("phase", ["take an attempt's locks", "stop an attempt", "commit a copy"])
def test_a_node_that_does_not_answer_is_dropped_in_every_phase(agents, attempt, phase):
    a, b = agents
    if phase.startswith("commit"):
        run(agents, attempt)
    elif phase.startswith("stop"):
        a.report(finished=Finished(attempt=attempt, error={"message": "it broke"}))
    else:
        a.report(prepared=pb.Prepared(attempt=attempt))
    tick(a, DEADLINE / 2)
    assert not b.expelled
    tick(a, DEADLINE + 1)
    assert (a.expelled, b.expelled) == ("", f"it did not {phase} in time")
    a.state.execute(Leave(b, b.expelled))
    a.report(finished=Finished(attempt=attempt))
    assert b.errors()[0].startswith("node b was lost: it did not")


def test_the_deadline_does_not_limit_a_live_clients_after(agents, attempt, monkeypatch):
    _, b = agents
    run(agents, attempt)
    clock = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    for _ in range(20):
        clock[0] += DEADLINE / 2
        b.report(heartbeat=pb.Heartbeat(runs=[RunProgress(attempt=attempt)]))
        tick(b, 1)
        assert not b.expelled
    b.report(committed=pb.Committed(attempt=attempt, destination="replica"))
    assert b.errors() == [""]


@pytest.mark.parametrize("freed", ["before the other node answers", "after"])
def test_a_refused_delivery_tries_again_once_the_lock_is_free(agents, attempt, freed):
    a, b = agents
    b.report(prepared=pb.Prepared(attempt=attempt, refusal="inside read", refusing_set="replica"))
    steps = [
        lambda: b.report(unlocked=True, unlocked_set="replica"),
        lambda: a.report(finished=Finished(attempt=attempt)),
    ]
    first, second = steps[:: -1 if freed == "after" else 1]
    first()
    b.report(unlocked=True, unlocked_set="another")
    assert not b.take("prepare")
    second()
    assert len(b.take("prepare")) == 1


def test_a_plan_is_never_forgotten_while_an_attempt_needs_it(agents):
    a, b = agents
    a.attach("policy")
    a.hold("policy", 1)
    for number in range(260):
        a.attach(f"replica-{number}")
        a.copy("policy", f"replica-{number}")
    prepares = a.take("prepare")
    assert len({prepare.run.plan_id for prepare in prepares}) == 260
    assert not any(prepare.forget_plans for prepare in prepares)
    for prepare in prepares:
        a.report(finished=Finished(attempt=prepare.run.attempt, written=BYTES))
    a.report(detach=pb.Detach(attachment=a.ranks["replica-259"]))
    b.attach("late")
    b.copy("policy", "late")
    # The five oldest make room, and the last is of a set that has gone.
    expected = [prepare.run.plan_id for prepare in (*prepares[:5], prepares[-1])]
    assert list(a.take("prepare")[0].forget_plans) == expected


def test_readers_leave_the_trainer_one_snapshot(agents):
    a, b = agents
    a.attach("policy", snapshots=2)
    for name in ("first", "second", "third"):
        b.attach(name)
    a.hold("policy", 1)
    b.copy("policy", "first")
    (first,) = b.take("prepare")
    a.hold("policy", 1, 2)
    b.copy("policy", "second")
    a.hold("policy", 1, 3)
    b.copy("policy", "third")
    assert not b.take("prepare")
    run(agents, first.run.attempt)
    assert [(p.version.number, len(p.destinations)) for p in b.take("prepare")] == [(3, 2)]


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_a_cache_that_is_replaced_between_two_rounds_fails_the_copies_that_waited(agents, side):
    a, _ = agents
    a.attach("prefill", versioned=False)
    a.attach("decode", versioned=False)
    a.copy("prefill", "decode", tag="t", when_ready=True)
    leaving = pb.Report(detach=pb.Detach(attachment=a.ranks[side]))
    ready = pb.Report(request=Request(ready=Tag(set="prefill", tag="t")))
    a.report(leaving, a.attaching(side, versioned=False), ready)
    assert a.errors() == [f"rank 0 of {side}, on a, has detached"]


def test_a_withdrawn_tag_starts_no_copy(agents):
    a, _ = agents
    a.attach("prefill", versioned=False)
    a.attach("decode", versioned=False)
    a.report(request=Request(ready=Tag(set="prefill", tag="t")))
    a.report(request=Request(id=next(IDS), withdraw=Tag(set="prefill", tag="t")))
    a.copy("prefill", "decode", tag="t", when_ready=True)
    assert not a.take("prepare")
    a.report(request=Request(ready=Tag(set="prefill", tag="t")))
    assert len(a.take("prepare")) == 1


def test_a_pull_of_the_newest_never_joins_a_slow_readers_old_snapshot(agents):
    a, b = agents
    a.attach("policy", snapshots=2)
    b.attach("slow")
    b.attach("late")
    a.hold("policy", 1)
    b.copy("policy", "slow")
    (slow,) = b.take("prepare")
    a.hold("policy", 1, 50)
    a.hold("policy", 1)  # It is writing 51 over 50.
    b.copy("policy", "late")
    run(agents, slow.run.attempt)
    assert not b.take("prepare")
    a.hold("policy", 1, 51)
    assert [prepare.version.number for prepare in b.take("prepare")] == [51]


def test_a_destination_that_leaves_during_prepare_does_not_strand_the_others(agents):
    a, b = agents
    a.attach("policy")
    for name in ("staying", "leaving"):
        b.attach(name)
        b.copy("policy", name)
    a.hold("policy", 1)
    attempt = b.take("prepare")[0].run.attempt
    b.report(detach=pb.Detach(attachment=b.ranks["leaving"]))
    b.report(prepared=pb.Prepared(attempt=attempt, refusal="a rank on b has just left"))
    a.report(finished=Finished(attempt=attempt))
    assert [list(prepare.destinations) for prepare in b.take("prepare")] == [[b.ranks["staying"]]]


def test_a_plans_warning_reaches_the_requester(agents):
    state = agents[0].state
    old, new = FakeAgent(state, "c", "cuda:0", "2.27.7"), FakeAgent(state, "d", "cuda:0", "2.28.9")
    old.attach("policy", versioned=False)
    new.attach("replica", versioned=False)
    new.copy("policy", "replica")
    attempt = new.take("prepare")[0].run.attempt
    old.report(finished=Finished(attempt=attempt))
    new.report(finished=Finished(attempt=attempt, written=BYTES))
    (warning,) = new.take("reply")[0].result.destinations[0].warnings
    assert "2.27.7" in warning and "2.28.9" in warning


def test_a_prefetch_waits_for_the_readers_of_the_last_one(agents):
    a, b = agents
    a.attach("policy")
    a.attach("late")
    b.attach("replica.prefetched")
    a.hold("policy", 2)
    epoch = a.state._sets.attached["policy"].epoch
    held = [pb.Version(origin="policy", epoch=epoch, number=1)]
    b.report(state=pb.RankState(attachment=b.ranks["replica.prefetched"], versions=held))
    a.copy("policy", "late", version=1)
    (reading,) = b.take("prepare")
    b.copy("policy", "replica.prefetched", pulling_rank=0)
    assert not b.take("prepare")
    run((b, a), reading.run.attempt)
    assert [each.version.number for each in b.take("prepare")] == [2]


@pytest.fixture
def far(agents, attempt):
    """Gives the source's Prepare of a second copy, to a node that is now known to be far away."""
    a, b = agents
    run(agents, attempt)
    b.report(committed=pb.Committed(attempt=attempt))
    b.report(round_trip=0.04)
    a.hold("policy", 2)
    a.commands, b.commands = [], []
    b.copy("policy", "replica")
    assert not b.commands
    return a.take("prepare")[0]


def test_a_far_destination_locks_and_starts_in_one_message(agents, far):
    a, b = agents
    a.report(prepared=pb.Prepared(attempt=far.run.attempt))
    assert not far.start and a.take("start") == [far.run.attempt]
    assert b.take("prepare")[0].start and not b.commands
    a.report(finished=Finished(attempt=far.run.attempt))
    b.report(finished=Finished(attempt=far.run.attempt, written=BYTES))
    b.report(committed=pb.Committed(attempt=far.run.attempt))
    assert b.errors() == [""]


def test_a_far_destination_is_not_touched_if_the_source_refuses(agents, far):
    a, b = agents
    a.report(prepared=pb.Prepared(attempt=far.run.attempt, refusal="busy", refusing_set="policy"))
    assert not b.take("prepare") and not b.take("abort")
    a.report(unlocked=True, unlocked_set="policy")
    assert a.take("prepare")


def test_a_far_destination_that_has_refused_is_asked_first_again(agents, far):
    a, b = agents
    a.report(prepared=pb.Prepared(attempt=far.run.attempt))
    b.take("prepare")
    b.report(prepared=pb.Prepared(attempt=far.run.attempt, refusal="busy", refusing_set="replica"))
    assert a.take("abort") == [far.run.attempt]
    a.report(finished=Finished(attempt=far.run.attempt))
    b.report(unlocked=True, unlocked_set="replica")
    assert not b.take("prepare")[0].start and not b.errors()


def test_losing_a_far_destination_before_it_is_asked_frees_the_source(agents, far):
    a, b = agents
    a.state.execute(Leave(b, "its connection closed"))
    assert a.take("abort") == [far.run.attempt]
    a.report(finished=Finished(attempt=far.run.attempt))
    assert a.take("release") and not a.take("start")


def test_a_grant_ends_when_a_later_agent_asks_to_encrypt_its_uplink(agents):
    a, _ = agents
    plain, encrypted = (Uplink(("lan", "far"), 1e9, encrypt) for encrypt in (False, True))
    far = FakeAgent(a.state, "far", network="far", uplinks=[plain])
    pages = Holding(DType.float32, (4,), (Box.whole((4,)),), dims=("page",))
    sides = []
    for agent, name in ((a, "prefill"), (far, "decode")):
        report = agent.attaching(name, versioned=False)
        report.attach.layout.CopyFrom(encode_rank_layout(RankLayout.of({"w": pages})))
        agent.report(report)
        sides.append(Selection(set=name, dims=[{"dim": "page", "indices": bytes(8)}]))
    far.report(request=Request(id=next(IDS), copy=Copy(source=sides[0], destinations=sides[1:])))
    run((a, far), far.take("prepare")[0].run.attempt, written=4)
    (given,) = [command for command in far.take("grants") if command.HasField("grant")]

    FakeAgent(a.state, "c", uplinks=[plain])
    assert not far.take("grants")
    FakeAgent(a.state, "d", uplinks=[encrypted])
    for agent in (a, far):
        assert given.grant.id in [command.revoke for command in agent.take("grants")]
