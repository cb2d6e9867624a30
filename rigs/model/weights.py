"""The weights strand: makes each call on real sets, tells the model, and compares the two."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

import tensorway as tw
from rigs.model import sequences
from rigs.model.contents import NAMES, Contents, Spec, Values, as_served, draw_values
from rigs.model.oracle import ORIGIN, PREFETCHED, Model, ModelDelivery, ModelSet
from rigs.model.ranks import OpenBlock, Ranks
from rigs.model.strand import Finding, Strand

# It fills memory that holds no version, and is exact in every dtype.
GARBAGE = 96.0


class Deliberate(Exception):
    """Raised on purpose inside `write` or `after`."""


@dataclass(eq=False)
class Request:
    """One copy, or the pulls or prefetches of all the ranks of one set."""

    verb: str
    deliveries: dict[str, ModelDelivery]
    transfers: list[tw.Transfer] = field(default_factory=list)
    ranks_that_ran_after: set[int] = field(default_factory=set)


class Weights(Strand):
    draw = staticmethod(sequences.draw)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._model, self._size = Model(), 6
        self._ranks: dict[str, Ranks] = {}
        self._requests: list[Request] = []
        self._ways_out: dict[str, Callable[[], None]] = {}  # of what each set has left open
        self._saved: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}  # while suspended

    def resize(self, size: int) -> None:
        self._size = size

    def attach(self, name: str, **options: Any) -> None:
        self.close(name)
        spec = Spec(**options)
        self._ranks[name] = Ranks(self.clients, self.prefix + name, spec, self._size)
        zeros = Contents(spec, spec.allocate((self._size, self._size)))
        self._model.sets[name] = ModelSet(spec, [zeros])
        if name == ORIGIN:
            self._model.origins.append(self._model.sets[name])
        self._model.look()

    def close(self, name: str) -> None:
        if name not in self._ranks:
            return
        self.leave(name)
        for handle in self._ranks.pop(name).handles:
            handle.close()
        del self._model.sets[name]
        self._model.sets.pop(name + PREFETCHED, None)
        self._model.look()
        # A copy could go on to fill the next set of this name.
        for each in name, name + PREFETCHED:
            self.cancel(each)
            self._model.pending.pop(each, None)

    def write(
        self, seed: int, conflicting: bool = False, raises: bool = False, leave_open: bool = False
    ) -> None:
        origin = self._model.sets.get(ORIGIN)
        if origin is None or origin.suspended or origin.inside == "write":
            return
        values = origin.spec.store(self._values(seed, not conflicting))
        if origin.inside == "read":
            # It has to wait for the reader. If it does not, `leave` finds the bytes changed.
            with (
                contextlib.suppress(tw.WaitTimeoutError),
                self._writing(values, False, self.waits.pause),
            ):
                pass
        elif leave_open:
            self._ways_out[ORIGIN] = OpenBlock(
                self._writing(values, raises, self.waits.stall)
            ).leave
        else:
            with self._writing(values, raises, self.waits.stall):
                pass

    def read(self, name: str, leave_open: bool = False) -> None:
        each = self._model.sets.get(name)
        is_pulling = any(r.verb == "pull" and name in r.deliveries for r in self._requests)
        if each is None or each.suspended or each.inside or is_pulling:
            return
        if leave_open:
            self._ways_out[name] = OpenBlock(self._reading(name)).leave
            each.inside = "read"
        else:
            with self._reading(name):
                pass

    def leave(self, name: str) -> None:
        """Ends the `read`, `write` or `after` that this set was left inside."""
        if way_out := self._ways_out.pop(name, None):
            way_out()
            self._model.sets[name].inside = None

    def pull(
        self,
        source: str,
        into: list[str],
        verify: bool = False,
        after: Any = None,
        prefetched: bool = False,
        **which: Any,
    ) -> None:
        """With `prefetched`, it asks for the version that was prefetched, if there is one."""
        for name in into:
            each = self._model.sets.get(name)
            if not self._is_free(name) or each.suspended:
                continue
            copy, asked = self._model.sets.get(name + PREFETCHED), which
            if prefetched and copy is not None and copy.serves is not None:
                version = copy.serves - self._model.origins[-1].last_begun
                asked = which | {"version": version, "min_version": None}
            delivery = self._expect(source, name, after, is_pull=True, **asked)
            gate = threading.Event()
            if after == "waits" and name == into[0] and not each.inside:
                each.inside, self._ways_out[name] = "after", gate.set
            else:
                gate.set()
            self._requests.append(request := Request("pull", {name: delivery}))
            for rank, handle in enumerate(self._ranks[name].handles):
                first = self._ranks[name].arrays[rank][delivery.names[0]]
                run = partial(self._after, request, rank, first, gate)
                transfer = handle.pull(
                    self.prefix + source,
                    delivery.version,
                    min_version=delivery.min_version,
                    tensors=delivery.names if "tensors" in which else None,
                    after=run if after else None,
                    verify=verify,
                )
                request.transfers.append(transfer)

    def prefetch(self, source: str, into: list[str], verify: bool = False, **which: Any) -> None:
        # Release 0.1.0 has no prefetch.
        for replica in into if hasattr(tw.TensorSet, "prefetch") else ():
            name, model = replica + PREFETCHED, self._model
            if replica not in model.sets or name in model.pending:
                continue
            spec = replace(model.sets[replica].spec, overlapped=False, staged=False)
            zeros = Contents(spec, spec.allocate((self._size, self._size)))
            copy = model.sets.setdefault(name, ModelSet(spec, [zeros]))
            copy.sources.add(source)
            copy.origin = model.origins[-1] if model.origins else None
            delivery = self._expect(source, name, None, **which)
            delivery.behind = model.pending.get(replica)
            transfers = [
                handle.prefetch(
                    self.prefix + source,
                    delivery.version,
                    min_version=delivery.min_version,
                    tensors=delivery.names if "tensors" in which else None,
                    verify=verify,
                )
                for handle in self._ranks[replica].handles
            ]
            self._requests.append(Request("prefetch", {name: delivery}, transfers))

    def copy(self, source: str, into: list[str], verify: bool = False, **which: Any) -> None:
        deliveries = {n: self._expect(source, n, None, **which) for n in into if self._is_free(n)}
        if not deliveries:
            return
        # This node's agent is never restarted, so the requester always learns how its copy ended.
        client, first = self.clients["a"], next(iter(deliveries.values()))
        sides = [
            client.tensors(self.prefix + name).select(each.names if "tensors" in which else None)
            for name, each in deliveries.items()
        ]
        transfer = client.copy(
            self.prefix + source, sides, first.version, min_version=first.min_version, verify=verify
        )
        self._requests.append(Request("copy", deliveries, [transfer]))

    def restore(self) -> None:
        """Fills a trainer that has yet to write from a replica, if one is whole and at rest."""
        origin = self._model.sets.get(ORIGIN)
        if origin is None or origin.last_begun or origin.suspended or origin.inside:
            return
        holders = [n for n in self._model.sets if self._model.is_holder(n, origin.spec.names)]
        if holders and not origin.spec.snapshots:
            origin.last_begun = self._model.sets[holders[0]].serves
            for delivery in self._model.pending.values():
                delivery.may_have_seen_newer = True
            self.pull(holders[0], [ORIGIN])
            origin.restored = self._model.pending[ORIGIN].outcomes
            self.await_end(self._requests[-1].transfers)
            self._judge(self._requests[-1])
            self.counts["restored trainers"] += bool(origin.readable)

    def cancel(self, name: str) -> None:
        for request in [each for each in self._requests if name in each.deliveries]:
            for delivery in request.deliveries.values():
                delivery.may_fail = True
            if request.verb == "pull" and request.deliveries[name].destination.inside == "after":
                self.leave(name)
            for transfer in request.transfers:
                transfer.cancel()
            self.await_end(request.transfers)
            self._judge(request)

    def suspend(self, name: str) -> None:
        each = self._model.sets.get(name)
        if each is None or each.suspended:
            return
        self.leave(name)
        for handle in self._ranks[name].handles:
            handle.suspend(self.waits.stall)
        each.suspended, self._saved[name] = True, self._ranks[name].save()
        for array, _ in self._saved[name]:
            array[...] = GARBAGE
        self._model.look()

    def resume(self, name: str, keep: bool) -> None:
        each = self._model.sets.get(name)
        if each is None or not each.suspended:
            return
        # A pending transfer may have ended before `suspend`, and is yet to be checked.
        if keep := keep or name in self._model.pending:
            for array, saved in self._saved[name]:
                array[...] = saved
        else:
            garbage = each.spec.allocate((self._size,) * 2, lambda n, t: np.full(n, GARBAGE, t))
            each.may_hold = [Contents(each.spec, garbage)]
            each.readable, each.serves = False, None
        for handle in self._ranks[name].handles:
            handle.resume(keep_version=keep)
        each.suspended = False
        self._model.look()

    def restart(self, node: str | None) -> None:
        """Restarts a node's agent, or the coordinator. The sets that this ends attach again."""
        for name in list(self._ways_out):
            self.leave(name)
        for delivery in self._model.pending.values():
            delivery.may_fail, delivery.at_least, delivery.prefetched_from = True, 0, None
        self.cluster.restart(node)
        self.counts[f"restarts of {'an agent' if node else 'the coordinator'}"] += 1
        if node:
            specs = {name: self._model.sets[name].spec for name in self._ranks}
            lost = {name: spec for name, spec in specs.items() if node in spec.nodes}
            for name in lost:
                self.close(name)
            self.clients[node].close()
            self.clients[node] = tw.connect(self.cluster.socket(node))
            for name, spec in lost.items():
                self.attach(name, **vars(spec))

    def settle(self) -> None:
        for request in list(self._requests):
            if all(map(self._model.must_end, request.deliveries.values())):
                self.await_end(request.transfers)
        self.pause_for([transfer for each in self._requests for transfer in each.transfers])
        for request in list(self._requests):
            if all(transfer.done() for transfer in request.transfers):
                self._judge(request)

    def finish(self) -> None:
        for name in list(self._ways_out):
            with contextlib.suppress(Finding, tw.TensorwayError):
                self.leave(name)
        super().finish()

    def _values(self, seed: int, agreeing: bool) -> Values:
        return draw_values(seed, self._size, agreeing)

    def _is_free(self, name: str) -> bool:
        return name in self._model.sets and name not in self._model.pending

    def _expect(
        self,
        source: str,
        name: str,
        after: str | None,
        version: int | None = None,
        min_version: int | None = None,
        tensors: Any = NAMES,
        is_pull: bool = False,
    ) -> ModelDelivery:
        model, destination = self._model, self._model.sets[name]
        last = model.origins[-1].last_begun if model.origins else 0
        numbers = (None if n is None else max(last + n, 1) for n in (version, min_version))
        names = tuple(n for n in destination.spec.names if n in tensors) or ("embed",)
        before = list(destination.may_hold)
        delivery = ModelDelivery(source, destination, names, *numbers, after, before)
        if version is None and source in model.sets:
            delivery.at_least = model.sets[source].serves or 0
        if is_pull:
            delivery.prefetched_from = model.trainer_prefetched(name, delivery)
        if is_pull and version is not None:
            delivery.behind = model.pending.get(name + PREFETCHED)
        model.pending[name] = delivery
        model.look()
        return delivery

    def _after(self, request: Request, rank: int, array: np.ndarray, gate: threading.Event) -> None:
        (delivery,) = request.deliveries.values()
        gate.wait()
        request.ranks_that_ran_after.add(rank)
        if delivery.after == "changes":
            array += 1
        elif delivery.after == "raises" and rank == 0:
            raise Deliberate

    @contextlib.contextmanager
    def _writing(self, values: Any, raises: bool, timeout: float) -> Iterator[None]:
        origin, ranks = self._model.sets[ORIGIN], self._ranks[ORIGIN]
        version, was_inside = origin.last_begun + 1, origin.inside
        with contextlib.suppress(Deliberate), ranks.writing(version, timeout):
            origin.last_begun, origin.inside, origin.readable = version, "write", False
            if origin.spec.snapshots < 2:
                origin.serves = None
            self._model.look()
            ranks.fill(values)
            yield
            origin.inside, origin.serves = was_inside, None
            if raises:
                raise Deliberate
            names = frozenset(values)
            origin.may_hold = [Contents(origin.spec, values, version, names, names)]
            origin.written.append(as_served(origin.may_hold[0]))
            origin.readable, origin.serves = True, version
        for delivery in self._model.pending.values():
            delivery.at_least = 0
        self._model.look()

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        """Enters `read` on every rank, and checks what each shows on the way in and out."""
        each, ranks = self._model.sets[name], self._ranks[name]
        is_settled = name not in self._model.pending
        with contextlib.ExitStack() as stack:
            shown = {}
            for handle in ranks.handles:
                try:
                    version = stack.enter_context(handle.read(self.waits.stall))
                except tw.WaitTimeoutError:
                    raise
                except tw.TensorwayError as error:
                    if each.readable and is_settled:
                        raise Finding("unreadable", f"{name}: {error}") from None
                    continue
                if each.readable is False and is_settled:
                    raise Finding("wrong read", f"{name} shows version {version}, and has none")
                matching = self._matching(name, handle.rank, version)
                shown[handle.rank] = matching[0]
                if each.readable and is_settled:
                    each.may_hold, each.serves = matching, version
                self.counts["reads"] += 1
            yield
            for rank, contents in shown.items():
                if changed := ranks.differences(rank, contents.values):
                    raise Finding("changed inside read", f"{changed} of rank {rank} of {name}")

    def _matching(self, name: str, rank: int, version: int) -> list[Contents]:
        """Returns the states that explain what this rank shows. There must be one."""
        allowed = [each for each in self._model.sets[name].may_hold if each.version == version]
        wrong = [self._ranks[name].differences(rank, each.values) for each in allowed]
        if all(wrong):
            why = f"wrong {min(wrong, key=len)}" if wrong else "no copy that could give it"
            raise Finding(
                "wrong read", f"rank {rank} of {name} shows version {version}, with {why}"
            )
        return [each for each, names in zip(allowed, wrong, strict=True) if not names]

    def _judge(self, request: Request) -> None:
        """Checks how a request ended, and then what its destinations show."""
        self._requests.remove(request)
        for name, delivery in request.deliveries.items():
            each = delivery.destination
            if self._model.sets.get(name) is not each:
                continue
            del self._model.pending[name]
            asker = self.prefix + name.removesuffix(PREFETCHED)
            errors = [transfer.result.destinations[asker] for transfer in request.transfers]
            if any(errors):
                if not delivery.may_fail:
                    raise Finding("needless failure", f"{name}: {next(filter(None, errors))}")
                each.readable = False if request.verb == "pull" and all(errors) else None
                each.serves, each.maybe_half_written = None, True
                self.counts["allowed failures"] += 1
            else:
                self._judge_success(request, name, delivery)
            # A prefetched copy cannot be read. Its bytes are checked in the sets that it fills.
            if not each.suspended and request.verb != "prefetch":
                with self._reading(name):
                    pass
        self._model.look()

    def _judge_success(self, request: Request, name: str, delivery: ModelDelivery) -> None:
        each = delivery.destination
        if delivery.after and len(request.ranks_that_ran_after) < len(request.transfers):
            raise Finding("after did not run", f"the pull into {name} succeeded")
        if delivery.after == "raises" or not delivery.outcomes:
            raise Finding("wrong success", f"no direct copy of {delivery.source} fits {name}")
        versions = {transfer.result.version for transfer in request.transfers}
        if len(versions) > 1 or min(versions) < delivery.at_least:
            raise Finding("wrong version", f"{name} got {versions}, not {delivery.at_least}")
        # A broadcast reports one number, though its destinations may get different versions.
        is_alone = len(request.deliveries) == 1
        each.may_hold = [c for c in delivery.outcomes if not is_alone or c.version in versions]
        if not each.may_hold:
            raise Finding("wrong success", f"no direct copy gives {name} version {versions}")
        # After a failed pull, a copy that has nothing to move leaves the set unreadable.
        is_whole = delivery.names == each.spec.names
        each.readable = True if request.verb != "copy" or not each.maybe_half_written else None
        each.serves = min(versions) if request.verb == "prefetch" else None
        if delivery.prefetched_from and (traffic := request.transfers[0].result.traffic):
            raise Finding("not local", f"{name} had prefetched its version, but used {traffic}")
        each.maybe_half_written &= not (is_whole and each.readable)
        origin = self._model.sets.get(ORIGIN)
        facts = {
            "deliveries": True,
            "prefetches": request.verb == "prefetch",
            "of a prefetched version": delivery.prefetched_from,
            "in a broadcast": not is_alone,
            "from a replica's name": delivery.source != ORIGIN,
            "with the trainer closed": delivery.source == ORIGIN and origin is None,
            "from snapshots": delivery.source == ORIGIN and origin and origin.spec.snapshots,
            "of a subset": not is_whole,
            "with after": delivery.after,
            "into ties": each.spec.tied,
            "into overlaps": each.spec.overlapped,
            "into named dims": each.spec.dims,
            "into a narrow dtype": each.spec.dtype != "float32",
            "into staged memory": each.spec.staged,
        }
        self.counts.update(fact for fact, holds in facts.items() if holds)
