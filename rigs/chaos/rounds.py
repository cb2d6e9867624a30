"""Runs one round for each fault, and counts what went wrong.

A round starts transfers, injects the fault, waits for the transfers to end and undoes the fault. It
then checks that every set can still take a new version.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

import tensorway as tw
from rigs.chaos.cluster import ChaosCluster
from rigs.chaos.seeded_faults import READERS, ROLES, WRITERS, Fault

# A wait of this many deadlines is a hang. A fault is noticed within one, and a new attempt needs
# time of its own.
_HANG_DEADLINES = 5
_RECOVERY_SECONDS = 60.0


@dataclass
class Totals:
    faults: int = 0
    during_transfer: int = 0
    reads: int = 0
    completed: int = 0
    failed: int = 0
    deltas: int = 0  # of the completed transfers
    # The longest time, in seconds, from a lasting fault to an error that it caused.
    slowest_failure: float = 0.0
    wrong: list[str] = field(default_factory=list)
    hangs: list[str] = field(default_factory=list)
    unusable: list[str] = field(default_factory=list)


class RoundRunner:
    def __init__(
        self, cluster: ChaosCluster, deadline: float, log: Callable[[str], object]
    ) -> None:
        self.totals = Totals()
        self._cluster, self._clients = cluster, cluster.clients
        self._deadline, self._log = deadline, log
        self._hang_seconds = _HANG_DEADLINES * deadline
        self._versions = itertools.count(1)

    def run(self, faults: Iterable[Fault]) -> Totals:
        for number, fault in enumerate(faults, 1):
            self._label = f"fault {number} ({fault})"
            if number == 1:
                self._recover(fault)
            self._inject(fault)
            self._cluster.replace_clients(fault)
            self._recover(fault)
            self._collect_findings()
            self.totals.faults = number
            if self.totals.unusable:
                break
        return self.totals

    def _inject(self, fault: Fault) -> None:
        # Collect first, because a client that is killed loses its findings.
        self._collect_findings()
        requesters = self._start_transfers(fault, self._write())
        time.sleep(fault.delay)
        writes = self._start_writes(next(self._versions)) if fault.writes_meanwhile else {}
        target = fault.target if fault.part == "client" else None
        with self._cluster.injected(fault):
            injected_at = time.monotonic()
            if fault.lasts is None:
                outcomes = self._outcomes([name for name in requesters if name != target])
            else:
                time.sleep(fault.lasts * self._deadline)
        if fault.lasts is None:
            late = [o["at"] - injected_at for o in outcomes.values() if any(o["errors"].values())]
            self.totals.slowest_failure = max([self.totals.slowest_failure, *late])
        else:
            outcomes = self._outcomes([name for name in requesters if name != target])
        self._count(outcomes, injected_at)
        if target in requesters and fault.act == "freeze":
            self._outcomes([target])
        self._answers(writes)

    def _count(self, outcomes: Mapping[str, Any], injected_at: float) -> None:
        self.totals.during_transfer += any(each["at"] > injected_at for each in outcomes.values())
        self._log(self._label)
        for name, outcome in outcomes.items():
            self.totals.deltas += name == "patched" and outcome["is_delta"]
            for destination, error in outcome["errors"].items():
                self.totals.failed += error is not None
                self.totals.completed += error is None
                after = outcome["at"] - injected_at
                self._log(f"  {after:5.2f} s  {destination}, for {name}: {error or 'done'}")

    def _recover(self, fault: Fault) -> None:
        """Retries until every set has taken a new version, through the handles that it had."""
        until = time.monotonic() + _RECOVERY_SECONDS
        while trouble := self._use_everything(replace(fault, verified=False)):
            self._log(f"  not yet usable: {trouble}")
            if (dead := self._cluster.dead_daemons()) or time.monotonic() > until:
                self.totals.unusable.append(f"{self._label}: {dead or trouble}")
                return
            for client in self._clients.values():
                client.call("cancel")
            time.sleep(0.1)

    def _use_everything(self, fault: Fault) -> str | None:
        try:
            version = self._write()
            requesters = self._start_transfers(fault, version)
            waits = [
                self._clients[name].start("outcome", 2 * self._deadline) for name in requesters
            ]
            for wait in waits:
                wait.exception(self._hang_seconds)
            if errors := [e for wait in waits for e in wait.result()["errors"].values() if e]:
                return errors[0]
            for name in READERS:
                if (held := self._clients[name].call("read", self._hang_seconds)) != version:
                    self.totals.wrong.append(f"{self._label}: {name} has {held}, not {version}")
        except tw.TensorwayError as error:
            return str(error)
        return None

    def _write(self) -> int:
        version = next(self._versions)
        for write in self._start_writes(version).values():
            write.result(2 * self._hang_seconds)
        self._clients["prefill"].call("fill", version)
        return version

    def _start_writes(self, version: int) -> dict[str, Future[Any]]:
        return {n: self._clients[n].start("write", version, self._hang_seconds) for n in WRITERS}

    def _start_transfers(self, fault: Fault, version: int) -> list[str]:
        """Returns the clients that have requested a transfer."""
        pull = ("pull", "policy", version, fault.verified)
        commands: dict[str, tuple[Any, ...]] = dict.fromkeys(("split-0", "split-1"), pull)
        if fault.pushed:
            commands["policy-0"] = ("copy", "policy", ["staged", "shared"], version)
        else:
            commands |= dict.fromkeys(("staged", "shared"), pull)
        commands["patched"] = ("pull", "tuned", version, fault.verified)
        commands["decode"] = ("fetch_pages", "prefill", fault.pages, version)
        commands["neighbour"] = ("fetch_pages", "prefill", fault.pages, version, f"v{version}")
        for start in [self._clients[name].start(*command) for name, command in commands.items()]:
            start.result(self._hang_seconds)
        self._clients["prefill"].call("ready", f"v{version}")
        return list(commands)

    def _outcomes(self, names: Iterable[str]) -> dict[str, Any]:
        waits = {name: self._clients[name].start("outcome", self._hang_seconds) for name in names}
        return self._answers(waits)

    def _answers(self, waits: Mapping[str, Future[Any]]) -> dict[str, Any]:
        answers = {}
        for name, wait in waits.items():
            with contextlib.suppress(tw.TensorwayError):
                try:
                    answers[name] = wait.result(2 * self._hang_seconds)
                except TimeoutError as error:
                    self.totals.hangs.append(f"{self._label}: {name}: {error}")
                    self._log(f"HANG {self.totals.hangs[-1]}")
                    self._clients[name].call("cancel")
        return answers

    def _collect_findings(self) -> None:
        for name in ROLES:
            found = self._clients[name].call("findings")
            self.totals.reads += found["reads"]
            for wrong in found["wrong"]:
                self.totals.wrong.append(f"{self._label}: {wrong}")
                self._log(f"WRONG {self.totals.wrong[-1]}")
