"""Runs seeds on one cluster, and cuts a failing sequence down to the operations that matter."""

import contextlib
import itertools
import random
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import tensorway as tw
from rigs.model.deltas import Deltas
from rigs.model.pages import Pages
from rigs.model.quantizing import Quantizing
from rigs.model.strand import Finding, Operation, Waits
from rigs.model.weights import Weights

STRANDS = {"weights": Weights, "pages": Pages, "quantizing": Quantizing, "deltas": Deltas}
LENGTH = 30
# The registers are small, so that the larger tensors travel in several chunks.
_CLUSTER = """
registers: {count: 32, size: 64KiB}
nodes: {a: {devices: [cpu:0]}, b: {devices: [cpu:0]}, c: {devices: [cpu:0]}}
"""


@dataclass(frozen=True)
class Failure:
    strand: str
    seed: int
    finding: Finding
    operations: list[Operation]

    def __str__(self) -> str:
        lines = [f"Seed {self.seed}, {self.strand}. {self.finding}", *map(str, self.operations)]
        return "\n    ".join(lines)


class Runner:
    def __init__(self, cluster: tw.LocalCluster, waits: Waits) -> None:
        self.counts: Counter[str] = Counter()
        self._cluster, self._waits, self._runs = cluster, waits, itertools.count()

    def run(self, seeds: Iterable[int], length: int = LENGTH) -> Iterator[Failure]:
        for seed, strand in itertools.product(seeds, STRANDS):
            if seed % STRANDS[strand].seeds_apart:
                continue
            operations = STRANDS[strand].draw(random.Random(seed), length)
            if failure := self.play(strand, seed, operations, self.counts):
                yield failure

    def play(
        self, name: str, seed: int, operations: list[Operation], counts: Counter[str]
    ) -> Failure | None:
        strand = STRANDS[name](self._cluster, f"{next(self._runs)}-", self._waits, counts)
        played = []
        try:
            for operation in operations:
                played.append(operation)
                getattr(strand, operation.verb)(**operation.arguments)
                if not operation.hurried:
                    strand.settle()
                counts["operations"] += 1
            strand.settle()
        except Finding as finding:
            return Failure(name, seed, finding, played)
        except tw.TensorwayError as error:
            kind = "stall" if isinstance(error, tw.WaitTimeoutError) else "refused call"
            return Failure(name, seed, Finding(kind, str(error)), played)
        finally:
            strand.finish()
        return None

    def shrink(self, failure: Failure) -> Failure:
        """Leaves out each operation in turn, and keeps it out if the same kind of fault shows."""
        for index in reversed(range(len(failure.operations))):
            if index < len(failure.operations):
                fewer = failure.operations[:index] + failure.operations[index + 1 :]
                failure = self._retry(failure, fewer)
        return self._retry(failure, [replace(each, hurried=False) for each in failure.operations])

    def _retry(self, failure: Failure, operations: list[Operation]) -> Failure:
        again = self.play(failure.strand, failure.seed, operations, Counter())
        return again if again and again.finding.kind == failure.finding.kind else failure


@contextlib.contextmanager
def model_runner(waits: Waits | None = None, logs: Path | None = None) -> Iterator[Runner]:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "cluster.yaml")).write_text(_CLUSTER)
        with tw.LocalCluster(file, log_dir=logs) as cluster, warnings.catch_warnings():
            # Many sequences round on purpose.
            warnings.filterwarnings("ignore", ".* were (rounded|copied whole)")
            yield Runner(cluster, waits or Waits())
