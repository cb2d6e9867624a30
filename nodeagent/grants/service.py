"""This agent's grants and their copies, and the events that start and end them.

`RequestForwarder` offers each request here first. A grant ends when one of its ranks or workers
changes, or its peer or the coordinator is lost. It names attachments, not sets, so it never reaches
a later cache of the same name.
"""

import random
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterable

from tensorway.core.errors import TensorwayError
from tensorway.core.limits import MAX_PENDING_REQUESTS
from tensorway.core.release import GRANTS
from tensorway.nodeagent.aio.background import BackgroundTasks
from tensorway.nodeagent.coordinator_link import CoordinatorLink
from tensorway.nodeagent.grants.half import CopyContext, CopyHalf
from tensorway.nodeagent.grants.held import HeldGrant
from tensorway.nodeagent.grants.inline import InlineCopier
from tensorway.nodeagent.grants.links import AgentLink, local_links
from tensorway.nodeagent.grants.receiver import Receiver
from tensorway.nodeagent.grants.requests import ClientRequest, Forwarder, RequestKey
from tensorway.nodeagent.grants.sender import Sender
from tensorway.nodeagent.grants.share import Share
from tensorway.nodeagent.grants.tags import KeptTags
from tensorway.nodeagent.ranks.rank import Rank
from tensorway.nodeagent.ranks.registry import RankRegistry
from tensorway.nodeagent.runs.commands import AttemptCommands
from tensorway.nodeagent.workers.handle import Worker
from tensorway.protos import grants_pb2 as pb
from tensorway.protos.convert.page_requests import form_of
from tensorway.protos.convert.shares import encode_pools
from tensorway.protos.coordinator_pb2 import OnboardNodeAgentRequest, Report
from tensorway.protos.requests_pb2 import Progress, Reply
from tensorway.protos.runs_pb2 import Run


class Grants:
    def __init__(
        self,
        node: str,
        coordinator: CoordinatorLink,
        forwarder: Forwarder,
        ranks: RankRegistry,
        commands: AttemptCommands,
    ) -> None:
        self.tags = KeptTags(forwarder.hand_over)
        self._node, self._coordinator, self._ranks = node, coordinator, ranks
        self._context = CopyContext(
            coordinator, forwarder, commands, Share(), InlineCopier(), self.tags, self._on_over
        )
        self._grants: dict[int, HeldGrant] = {}
        self._by_form: dict[bytes, list[HeldGrant]] = {}
        self._halves: dict[tuple[AgentLink, int], CopyHalf] = {}
        self._asked: dict[RequestKey, CopyHalf] = {}
        # By peer, and by whether this node has the sources.
        self._links = {
            (node, link.sends): link for link in local_links(node, coordinator.deadlines, self)
        }
        self._with_news: set[HeldGrant] = set()
        self._traffic: Counter[tuple[str, str]] = Counter()  # by sender and network
        self._background = BackgroundTasks()

    # Clients' requests.

    def take(self, asked: ClientRequest) -> bool:
        """Returns False if the request must go to the coordinator."""
        request = asked.request
        match request.WhichOneof("kind"):
            case "copy":
                return asked.key in self._asked or self._copy(asked)
            case "await_tag":
                return self.tags.await_arrival(asked)
            case "inspect":
                return self._inspect(asked)
            case "ready" if self.tags.mark_ready(request.ready):
                pass
            case "withdraw" if self.tags.withdraw(request.withdraw):
                pass
            case _:
                return False
        asked.answer(Reply())
        return True

    def cancel(self, key: RequestKey) -> None:
        self.tags.cancel(key)
        if (half := self._asked.get(key)) is not None:
            half.cancel()

    @property
    def requests(self) -> list[RequestKey]:
        return [*self._asked, *self.tags.requests]

    def _copy(self, asked: ClientRequest) -> bool:
        if not self._by_form or (form := form_of(asked.request.copy)) is None:
            return False
        for grant in self._by_form.get(form, ()):
            if (opened := grant.open(asked.request.copy)) is not None:
                link = self._link_of(grant, sends=not grant.destinations)
                if link is None or not self._can_open(grant, link, opened):
                    return False
                self._open(grant, link, random.getrandbits(64), opened, asked)
                return True
        return False

    def _inspect(self, asked: ClientRequest) -> bool:
        def reply(progress: Progress) -> None:
            asked.answer(Reply(progress=progress))

        key = RequestKey(asked.key.client, asked.request.inspect)
        if (half := self._asked.get(key)) is None:
            return self.tags.inspect(key, reply)
        half.inspect(reply)
        return True

    # Copies.

    def _can_open(self, grant: HeldGrant, link: AgentLink, opened: pb.PeerMessage.Open) -> bool:
        if not (link.is_up and self._coordinator.has_lease):
            return False
        if len(self._halves) >= MAX_PENDING_REQUESTS:
            return False
        if not opened.tag:
            return True
        if link.sends:
            return self.tags.keeps((grant.source, opened.tag), arrival=False)
        return self.tags.can_expect((grant.destination, opened.tag))

    def _open(
        self,
        grant: HeldGrant,
        link: AgentLink,
        copy_id: int,
        opened: pb.PeerMessage.Open,
        asked: ClientRequest | None,
    ) -> None:
        kind = Sender if link.sends else Receiver
        half = self._halves[link, copy_id] = kind(
            self._context, grant, link, copy_id, opened, asked
        )
        if asked is not None:
            self._asked[asked.key] = half
        grant.pending += 1
        if not link.sends:
            grant.usage.pending += 1
            self._with_news.add(grant)
        half.begin()

    def _on_over(self, half: CopyHalf) -> None:
        grant = half.grant
        del self._halves[half.link, half.id]
        if half.asked is not None:
            del self._asked[half.asked.key]
        grant.pending -= 1
        self._unload_if_unused(grant)
        if half.link.sends:
            return
        self._with_news.add(grant)
        grant.usage.pending -= 1
        grant.usage.done += half.is_done
        grant.usage.failed += not (half.is_done or half.is_declined)
        grant.usage.bytes += half.written
        for network, count in half.traffic.items():
            self._traffic[grant.source_node, network] += count

    def _halves_where(self, wanted: Callable[[CopyHalf], object]) -> list[CopyHalf]:
        return [half for half in self._halves.values() if wanted(half)]

    # The other agents. These two are the methods of `LinkEvents`.

    def received(self, link: AgentLink, message: pb.PeerMessage) -> None:
        refusal = None
        if message.HasField("open"):
            grant = self._grants.get(message.open.grant)
            is_held = grant is not None and self._link_of(grant, link.sends) is link
            if grant is not None and is_held and self._can_open(grant, link, message.open):
                self._open(grant, link, message.copy, message.open, None)
            else:
                refusal = pb.PeerMessage.Stop(declined=True, is_answer=True)
        if (half := self._halves.get((link, message.copy))) is not None:
            half.receive(message)
        elif refusal is None and message.HasField("stop") and not message.stop.is_answer:
            # This half has done its work, and was forgotten.
            refusal = pb.PeerMessage.Stop(was_ready=True, is_answer=True)
        elif refusal is None and message.HasField("inspect"):
            link.send(pb.PeerMessage(copy=message.copy, progress=Progress()))
        if refusal is not None:
            link.send(pb.PeerMessage(copy=message.copy, stop=refusal))

    def link_lost(self, link: AgentLink, error: TensorwayError) -> None:
        for half in self._halves_where(lambda half: half.link is link):
            half.lose_peer(error)
        self._end([g for g in self._grants.values() if self._link_of(g, link.sends) is link])
        del self._links[link.peer, link.sends]

    def accept(self, peer: str, sock: socket.socket) -> None:
        """Takes a connection that another node has dialled, and that has proved the token."""
        if peer == self._node:
            sock.close()
            return
        if (link := self._links.get((peer, False))) is not None:
            link.lose("it has connected again")
        self._add_link(peer, sends=False).connect(sock)

    def _link_of(self, grant: HeldGrant, sends: bool) -> AgentLink | None:
        if not (grant.sources if sends else grant.destinations):
            return None
        return self._links.get((grant.destination_node if sends else grant.source_node, sends))

    def _add_link(self, peer: str, sends: bool) -> AgentLink:
        link = self._links[peer, sends] = AgentLink(peer, sends, self._coordinator.deadlines, self)
        return link

    async def _dial(self, link: AgentLink, worker: Worker, endpoint: Run.Endpoint) -> None:
        try:
            link.connect(await worker.dial_agent(endpoint))
        except TensorwayError as error:
            link.lose(str(error))

    # The coordinator.

    def command(self, command: pb.GrantCommand) -> None:
        match command.WhichOneof("kind"):
            case "grant":
                self._hold(command.grant)
            case "revoke" if grant := self._grants.get(command.revoke):
                self._end([grant])
            case "recall_share":
                self.end_all()
                self._context.share.give_back(lambda: self._report(share_returned=True))
            case "loan":
                loan = command.loan
                is_lent = self.tags.apply(loan, any(map(self._ranks.get, loan.keep)))
                if loan.id:
                    self._report(loan=loan.id, tag_is_busy=not is_lent)

    def describe(self, onboarding: OnboardNodeAgentRequest) -> None:
        """Says what a coordinator must know of. The copies of earlier grants may still run."""
        self.end_all()
        onboarding.share.extend(encode_pools(self._context.share.pools))
        onboarding.kept_sets.extend(sorted(self.tags.sets))

    def connected(self) -> None:
        if GRANTS not in self._coordinator.release.features:
            for name in list(self.tags.sets):
                self.tags.stop_keeping(name)

    def disconnected(self) -> None:
        self.tags.forget_loans()
        self._context.share.give_back(None)

    def tick(self) -> None:
        """Is called once per heartbeat."""
        coordinator = self._coordinator
        for link in list(self._links.values()):
            link.tick()
        for half in list(self._halves.values()):
            if not coordinator.has_lease:
                half.fail(TensorwayError(coordinator.unreachable()))
            elif isinstance(half, Receiver):
                half.check_stall()
            elif isinstance(half, Sender) and half.waits_for_frozen_rank:
                half.decline()
        if time.monotonic() > coordinator.heard_at + coordinator.deadlines.give_up:
            self.tags.fail_waiting(TensorwayError(coordinator.unreachable()))
        if self._with_news:
            self._report_usage()

    def _hold(self, message: pb.Grant) -> None:
        self._context.share.update(message.share)
        sides = [
            [self._ranks.get(each) for each in cache.attachments if cache.node == self._node]
            for cache in (message.source, message.destination)
        ]
        ranks = [[rank for rank in side if rank and _is_usable(rank)] for side in sides]
        if ranks != sides:
            self._report(ended=[message.id])
            return
        grant = self._grants[message.id] = HeldGrant(message, *ranks)
        self._by_form.setdefault(grant.form, []).append(grant)
        if grant.sources and self._link_of(grant, sends=True) is None:
            link = self._add_link(grant.destination_node, sends=True)
            self._background.run(self._dial(link, grant.sources[0].worker, message.peer))

    def _report(self, **fields: object) -> None:
        self._coordinator.send(Report(grants=pb.GrantReport(**fields)))  # type: ignore[arg-type]

    def _report_usage(self) -> None:
        report = Report()
        while self._with_news:
            usage = self._with_news.pop().usage
            report.grants.usage.append(usage)
            usage.done = usage.failed = usage.bytes = 0
        while self._traffic:
            (sender, network), count = self._traffic.popitem()
            hop = report.grants.traffic.add(network=network, bytes=count)
            hop.sender, hop.receiver = sender, self._node
        self._coordinator.send(report)

    # What ends a grant.

    def end_all(self) -> None:
        self._end(self._grants.values())

    def rank_changed(self, rank: Rank, gone: TensorwayError | None) -> None:
        """The rank's memory is about to be unmapped. `gone` says why, if the rank has left."""
        name = rank.info.set
        if gone is not None:
            for half in self._halves_where(lambda half: half.grant.has(rank)):
                half.fail(gone)
        self._end([grant for grant in self._grants.values() if grant.has(rank)])
        self._context.inline.unmap(rank)
        if gone and name in self.tags.sets:
            self.tags.forget_rank(name, rank.info.rank)
            if not any(other.info.set == name for other in self._ranks):
                self.tags.stop_keeping(name)

    def _end(self, grants: Iterable[HeldGrant]) -> None:
        """Runs that have started go on. Copies that need another go to the coordinator."""
        if not (ended := set(grants)):
            return
        for grant in ended:
            grant.has_ended = True
            del self._grants[grant.id]
            self._by_form[grant.form].remove(grant)
            if not self._by_form[grant.form]:
                del self._by_form[grant.form]
            self._unload_if_unused(grant)
        self._report(ended=[grant.id for grant in ended])
        # The newest go first, so that none is given the slots for which an older one waited.
        for half in reversed(self._halves_where(lambda half: half.grant in ended)):
            half.advance()

    def _unload_if_unused(self, grant: HeldGrant) -> None:
        if grant.has_ended and not grant.pending:
            self._context.commands.unload_granted([plan.run.plan_id for plan in grant.plans])


def _is_usable(rank: Rank) -> bool:
    return not rank.suspended and rank.buffers[0].memory is not None
