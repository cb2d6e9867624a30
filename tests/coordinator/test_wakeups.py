"""Drives the coordinator with simulated agents, whose messages arrive in a seeded random order.

Whenever no message is on its way, waking every parked delivery must start nothing and end nothing.
If it does, the event that should have woken that delivery was lost.
"""

import itertools
import random
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field

import pytest

from tensorway.coordinator.state import CoordinatorState
from tensorway.coordinator.tasks import Onboard, Reports
from tensorway.core.cluster.registers import RegisterSet
from tensorway.core.cluster.topology import Device, Membership, Node
from tensorway.core.deadlines import Deadlines
from tensorway.core.release import FEATURES, RELEASE
from tensorway.core.tensors.box import Box
from tensorway.core.tensors.dtypes import DType
from tensorway.core.tensors.layout import Holding, RankLayout
from tensorway.protos import coordinator_pb2 as pb
from tensorway.protos.convert.layouts import encode_rank_layout
from tensorway.protos.convert.values import encode_node
from tensorway.protos.requests_pb2 import Copy, Request, Selection
from tensorway.protos.runs_pb2 import Finished

HALF = 4  # the elements that each of a set's two ranks holds
LAYOUTS = [
    encode_rank_layout(
        RankLayout.of({"w": Holding(DType.float32, (2 * HALF,), (Box((rank * HALF,), (HALF,)),))})
    )
    for rank in range(2)
]
# The nodes of each set's two ranks.
PLACES = {"policy": "ab", "r1": "bb", "r2": "bc", "r3": "ca"}
ACTIONS = ["write"] * 6 + ["pull", "copy", "finish"] * 3 + ["read", "suspend", "cancel", "restart"]
IDS = itertools.count(1)


@dataclass(eq=False)
class Buffer:
    version: pb.Version | None = None
    readers: set[int] = field(default_factory=set)
    writer: object = None  # an attempt's id, or "client"


class FakeRank:
    """Has a real agent's locks, without its waiting."""

    def __init__(self, agent, name, number, snapshots):
        self.agent, self.name, self.number, self.id = agent, name, number, next(IDS)
        self.buffers = [Buffer() for _ in range(snapshots or 1)]
        self.snapshots, self.latest = snapshots, None
        self.reading = self.suspended = self.refused = False
        agent.ranks[self.id] = self
        rank = pb.Rank(set=name, rank=number, world_size=2, device="cpu:0", versioned=True)
        rank.MergeFrom(pb.Rank(layout=LAYOUTS[number], snapshots=snapshots, state=self.state()))
        agent.report(attach=rank)

    def state(self):
        return pb.RankState(
            attachment=self.id,
            versions=[each.version for each in self.buffers if each.version],
            latest=self.latest,
            writing=any(each.writer == "client" for each in self.buffers),
            suspended=self.suspended,
        )

    def changed(self):
        self.agent.report(state=self.state())
        if self.refused:
            self.refused = False
            self.agent.report(unlocked=True, unlocked_set=self.name)

    def toggle_write(self):
        if buffer := next((each for each in self.buffers if each.writer == "client"), None):
            buffer.writer, buffer.version = None, pb.Version(origin=self.name, number=self.latest)
        else:
            unread = [each for each in self.buffers if not each.readers]
            assert unread or not self.snapshots, "readers hold every snapshot"
            if not unread:
                return
            buffer = min(unread, key=lambda each: each.version.number if each.version else 0)
            buffer.writer, buffer.version, self.latest = "client", None, (self.latest or 0) + 1
        self.changed()

    def buffer_to_read(self, version):
        held = (b for b in self.buffers if b.version and b.version.number == version.number)
        return next((each for each in held if not (each.writer or self.suspended)), None)

    def buffer_to_write(self):
        (buffer,) = self.buffers
        return None if self.reading or self.suspended or buffer.readers or buffer.writer else buffer


class FakeAgent:
    """Stands for a `Peer`. Its commands and reports each wait in a queue, as on a real stream."""

    def __init__(self, state, name):
        self.state, self.node, self.link = state, name, next(IDS)
        self.commands, self.reports = deque(), deque()
        self.ranks, self.locked, self.unfinished, self.running = {}, {}, set(), {}
        devices = (Device("cpu:0", RegisterSet.uniform(4, 1 << 20)),)
        request = pb.OnboardNodeAgentRequest(
            node=encode_node(Node(name, devices, (Membership("lan", 1e9),))),
            ports=pb.Ports(ports={"cpu:0": 1}),
            release=RELEASE,
            features=FEATURES,
        )
        state.execute(Onboard(self, request, done := Future()))
        done.result(0)

    def send(self, command):
        self.commands.append(command)

    def report(self, **fields):
        self.reports.append(pb.Report(**fields))

    def deliver_report(self):
        self.state.execute(Reports(self, [self.reports.popleft()]))
        self.state.schedule()

    def obey(self):
        command = self.commands.popleft()
        match command.WhichOneof("kind"):
            case "prepare":
                self.prepare(command.prepare)
            case "start":
                self.start(command.start)
            case "abort":
                self.finish(command.abort)
            case "release":
                self.release(command.release.attempt, command.release.keep_sources)
            case "commit":
                commit = command.commit
                for rank, buffer in self.locked[commit.attempt][1]:
                    buffer.version = commit.versions.get(rank.name)
                self.release(commit.attempt)
                self.report(committed=pb.Committed(attempt=commit.attempt))

    def prepare(self, prepare):
        attempt, reads, writes = prepare.run.attempt, [], []
        for attachments, locked in ((prepare.sources, reads), (prepare.destinations, writes)):
            for rank in map(self.ranks.get, attachments):
                if rank is None:
                    return self.report(prepared=pb.Prepared(attempt=attempt, refusal="it left"))
                reading = locked is reads
                buffer = rank.buffer_to_read(prepare.version) if reading else rank.buffer_to_write()
                if buffer is None:
                    rank.refused = True
                    refusal = pb.Prepared(attempt=attempt, refusal="busy", refusing_set=rank.name)
                    return self.report(prepared=refusal)
                locked.append((rank, buffer))
        for _, buffer in reads:
            buffer.readers.add(attempt)
        for _, buffer in writes:
            buffer.writer = attempt
        self.locked[attempt] = reads, writes
        self.unfinished.add(attempt)
        if prepare.start:
            return self.start(attempt)
        return self.report(prepared=pb.Prepared(attempt=attempt))

    def start(self, attempt):
        if attempt in self.unfinished:
            writes = self.locked[attempt][1]
            self.running[attempt] = len(writes) * HALF * 4
            for rank, buffer in writes:
                buffer.version = None
                self.report(state=rank.state())

    def finish(self, attempt, **fields):
        if attempt in self.unfinished:
            self.unfinished.remove(attempt)
            written = self.running.pop(attempt, 0)
            self.report(finished=Finished(attempt=attempt, written=written, **fields))

    def release(self, attempt, keep_sources=False):
        reads, writes = self.locked.pop(attempt, ((), ()))
        if keep_sources:
            self.locked[attempt], reads = (reads, ()), ()
        for _, buffer in reads:
            buffer.readers.remove(attempt)
        for _, buffer in writes:
            buffer.writer = None
        for rank, _ in (*reads, *writes):
            rank.changed()

    def detach(self, rank):
        del self.ranks[rank.id]
        self.report(detach=pb.Detach(attachment=rank.id))
        for attempt, (reads, writes) in self.locked.items():
            if any(each is rank for each, _ in (*reads, *writes)):
                self.finish(attempt, error={"message": "it left"}, broken_sets=[rank.name])


class Simulation:
    def __init__(self, state, seed):
        self.state, self.random, self.snapshots = state, random.Random(seed), (0, 2, 3)[seed % 3]
        self.agents = {name: FakeAgent(state, name) for name in "abc"}
        self.deliveries = state._scheduler.deliveries
        self.ranks, self.requests = {}, []
        for name, number in itertools.product(PLACES, range(2)):
            self.attach(name, number)
        self.deliver()

    def attach(self, name, number):
        agent, snapshots = self.agents[PLACES[name][number]], self.snapshots * (name == "policy")
        self.ranks[name, number] = FakeRank(agent, name, number, snapshots)

    def request(self, name, number, copy):
        agent, request = self.ranks[name, number].agent, next(IDS)
        agent.report(request=Request(id=request, copy=copy))
        self.requests.append((agent, request))

    def act(self):
        """Does one thing that a client or a worker might do."""
        choose = self.random.choice
        name = choose(["r1", "r2", "r3"])
        rank, ranks = self.ranks[name, choose([0, 1])], list(self.ranks.values())
        idle = name not in {each.destination for each in self.parked()}
        match choose(ACTIONS):
            case "write":
                for number in choose([(0, 1), (0, 1), (0,), (1,)]):
                    writer, other = self.ranks["policy", number], self.ranks["policy", 1 - number]
                    if writer.state().writing or (writer.latest or 0) <= (other.latest or 0):
                        writer.toggle_write()
            case "finish":
                self.finish_runs(choose([1, 0.5]))
            case "pull" if idle:
                latest = self.ranks["policy", 0].latest or 0
                wanted = choose([{}, {"hooked": True}, {"min_version": latest + 1}])
                copy = Copy(source=Selection(set="policy"), destinations=[{"set": name}], **wanted)
                for copy.pulling_rank in range(2):
                    self.request(name, copy.pulling_rank, copy)
            case "copy" if idle:
                source = choose(list(PLACES))
                others = [{"set": each} for each in list(PLACES)[1:] if each != source]
                self.request(name, 0, Copy(source=Selection(set=source), destinations=others))
            case "read" if not rank.buffers[0].writer:
                rank = choose([each for each in ranks if each.reading] or [rank])
                rank.reading = not rank.reading
                rank.changed()
            case "suspend":
                rank = choose([each for each in ranks if each.suspended] or ranks)
                rank.suspended = not rank.suspended
                rank.changed()
            case "cancel" if self.requests:
                agent, request = choose(self.requests[-6:])
                agent.report(request=Request(cancel=request))
            case "restart":
                for each in choose([[rank], [rank], ranks[:2]]):  # The first two are the trainer's.
                    each.agent.detach(each)
                    self.attach(each.name, each.number)

    def finish_runs(self, share):
        for agent in self.agents.values():
            for attempt in list(agent.running):
                if self.random.random() < share:
                    agent.finish(attempt)

    def deliver(self, most=None):
        """Delivers messages in a random order: `most` of them, or else until none is left."""
        for _ in range(5000 if most is None else most):
            agents = self.agents.values()
            steps = [each.obey for each in agents if each.commands]
            steps += [each.deliver_report for each in agents if each.reports]
            if not steps:
                return
            self.random.choice(steps)()
        assert most is not None, "the coordinator and its agents never stop talking"

    def parked(self):
        live = (each for transfer in self.deliveries.transfers.live for each in transfer.deliveries)
        return {each: each.waiting_for for each in live if not (each.ended or each.attempt)}

    def check_nothing_sleeps_needlessly(self):
        self.deliver()
        before = self.parked()
        for delivery in before:
            self.deliveries.wake(delivery)
        self.state.schedule()
        self.deliver()
        after = self.parked()
        assert not [(d.destination, why) for d, why in before.items() if d not in after]

    def check_nothing_is_left(self):
        for agent, request in self.requests:
            agent.report(request=Request(cancel=request))
        for rank in self.ranks.values():
            rank.agent.detach(rank)
        self.deliver()
        state, usage = self.state, self.deliveries.usage
        assert not (self.deliveries.transfers.live or state._scheduler.attempts)
        assert not (state._waits._parked or state._sets._holders)
        assert not (usage.claims or usage._readers or usage._locked)
        for name, record in state._nodes.ready.items():
            assert not (record.plans._pins or any(record._taken.values()))
            assert not self.agents[name].locked


@pytest.mark.parametrize("seed", range(9))
def test_no_delivery_sleeps_through_what_it_waits_for(seed):
    state = CoordinatorState(Deadlines(1000), (), lambda _: None)
    simulation = Simulation(state, seed)
    for _ in range(40):
        for _ in range(3):
            simulation.act()
            simulation.deliver(simulation.random.randrange(8))
        simulation.check_nothing_sleeps_needlessly()
    simulation.check_nothing_is_left()
    state.close()
