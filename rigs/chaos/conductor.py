"""Plays one round per fault: start transfers, strike, see them end, heal, and use everything."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

import tensorway as tw
from rigs.chaos.schedule import READERS, ROLES, WRITERS, Fault
from rigs.chaos.stage import Stage

# In deadlines: a fault is noticed within one, and a fresh attempt needs time of its own.
_HANG = 5
_RECOVERY_SECONDS = 60.0


@dataclass
class Tally:
    faults: int = 0
    during_transfer: int = 0
    reads: int = 0
    completed: int = 0
    failed: int = 0
    slowest_failure: float = 0.0  # seconds from a lasting fault to the last error that it caused
    wrong: list[str] = field(default_factory=list)
    hangs: list[str] = field(default_factory=list)
    unusable: list[str] = field(default_factory=list)


class Conductor:
    def __init__(self, stage: Stage, deadline: float, log: Callable[[str], object]) -> None:
        self.tally = Tally()
        self._stage, self._players = stage, stage.players
        self._deadline, self._log = deadline, log
        self._patience = _HANG * deadline
        self._versions = itertools.count(1)

    def play(self, faults: Iterable[Fault]) -> Tally:
        for number, fault in enumerate(faults, 1):
            self._label = f"fault {number} ({fault})"
            if number == 1:
                self._recover(fault)
            self._strike(fault)
            self._stage.replace_players(fault)
            self._recover(fault)
            self._collect_findings()
            self.tally.faults = number
            if self.tally.unusable:
                break
        return self.tally

    def _strike(self, fault: Fault) -> None:
        self._collect_findings()  # or a victim would take its own to the grave
        askers = self._start_transfers(fault, self._write())
        time.sleep(fault.delay)
        writes = self._start_writes(next(self._versions)) if fault.overtaken else {}
        victim = fault.victim if fault.part == "client" else None
        with self._stage.suffering(fault):
            struck = time.monotonic()
            if fault.lasts is None:
                outcomes = self._outcomes([name for name in askers if name != victim])
            else:
                time.sleep(fault.lasts * self._deadline)
        if fault.lasts is None:
            late = [o["at"] - struck for o in outcomes.values() if any(o["errors"].values())]
            self.tally.slowest_failure = max([self.tally.slowest_failure, *late])
        else:
            outcomes = self._outcomes([name for name in askers if name != victim])
        self._count(outcomes, struck)
        if victim in askers and fault.act == "freeze":
            self._outcomes([victim])
        self._answers(writes)

    def _count(self, outcomes: Mapping[str, Any], struck: float) -> None:
        self.tally.during_transfer += any(each["at"] > struck for each in outcomes.values())
        self._log(self._label)
        for name, outcome in outcomes.items():
            for destination, error in outcome["errors"].items():
                self.tally.failed += error is not None
                self.tally.completed += error is None
                after = outcome["at"] - struck
                self._log(f"  {after:5.2f} s  {destination}, for {name}: {error or 'done'}")

    def _recover(self, fault: Fault) -> None:
        """Every set takes a new version, through the handles that it had."""
        until = time.monotonic() + _RECOVERY_SECONDS
        while trouble := self._use_everything(replace(fault, verified=False)):
            self._log(f"  not yet usable: {trouble}")
            if (dead := self._stage.dead_daemons()) or time.monotonic() > until:
                self.tally.unusable.append(f"{self._label}: {dead or trouble}")
                return
            for player in self._players.values():
                player.call("cancel")
            time.sleep(0.1)

    def _use_everything(self, fault: Fault) -> str | None:
        try:
            version = self._write()
            askers = self._start_transfers(fault, version)
            waits = [self._players[name].start("outcome", 2 * self._deadline) for name in askers]
            for wait in waits:
                wait.exception(self._patience)
            if errors := [e for wait in waits for e in wait.result()["errors"].values() if e]:
                return errors[0]
            for name in READERS:
                if (held := self._players[name].call("read", self._patience)) != version:
                    self.tally.wrong.append(f"{self._label}: {name} has {held}, not {version}")
        except tw.TensorwayError as error:
            return str(error)
        return None

    def _write(self) -> int:
        version = next(self._versions)
        for write in self._start_writes(version).values():
            write.result(2 * self._patience)
        self._players["prefill"].call("fill", version)
        return version

    def _start_writes(self, version: int) -> dict[str, Future[Any]]:
        return {n: self._players[n].start("write", version, self._patience) for n in WRITERS}

    def _start_transfers(self, fault: Fault, version: int) -> list[str]:
        """Returns the players that have asked for one."""
        pull = ("pull", "policy", version, fault.verified)
        commands: dict[str, tuple[Any, ...]] = dict.fromkeys(("split-0", "split-1"), pull)
        if fault.pushed:
            commands["policy-0"] = ("copy", "policy", ["staged", "shared"], version)
        else:
            commands |= dict.fromkeys(("staged", "shared"), pull)
        commands["decode"] = ("fetch_pages", "prefill", fault.pages, version)
        for start in [self._players[name].start(*command) for name, command in commands.items()]:
            start.result(self._patience)
        return list(commands)

    def _outcomes(self, names: Iterable[str]) -> dict[str, Any]:
        waits = {name: self._players[name].start("outcome", self._patience) for name in names}
        return self._answers(waits)

    def _answers(self, waits: Mapping[str, Future[Any]]) -> dict[str, Any]:
        answers = {}
        for name, wait in waits.items():
            with contextlib.suppress(tw.TensorwayError):
                try:
                    answers[name] = wait.result(2 * self._patience)
                except TimeoutError as error:
                    self.tally.hangs.append(f"{self._label}: {name}: {error}")
                    self._log(f"HANG {self.tally.hangs[-1]}")
                    self._players[name].call("cancel")
        return answers

    def _collect_findings(self) -> None:
        for name in ROLES:
            found = self._players[name].call("findings")
            self.tally.reads += found["reads"]
            for wrong in found["wrong"]:
                self.tally.wrong.append(f"{self._label}: {wrong}")
                self._log(f"WRONG {self.tally.wrong[-1]}")
