"""The deltas strand: the weights strand, with a trainer that has `deltas` and changes few values.

The same model judges every byte. A delta on a wrong base would be caught by its checksum and sent
again whole, which hides the mistake from that model. So this strand also fails if one is caught.
"""

import random
from dataclasses import replace
from typing import Any

import numpy as np

from rigs.model import sequences
from rigs.model.contents import Spec, Values, draw_values
from rigs.model.oracle import ORIGIN, ModelDelivery
from rigs.model.strand import Finding, Operation
from rigs.model.weights import Request, Weights

_CHANGED = 0.002


class Deltas(Weights):
    seeds_apart = 2

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._logged = len(self._log())

    @staticmethod
    def draw(rng: random.Random, length: int) -> list[Operation]:
        operations = [Operation("resize", {"size": rng.choice([48, 192])})]
        for operation in sequences.draw(rng, length * 2 // 3):
            arguments = operation.arguments
            if operation.verb == "attach" and arguments["name"] == ORIGIN:
                arguments = {"snapshots": rng.choice([1, 2, 3])} | arguments | {"deltas": True}
            if operation.verb != "resize":
                operations.append(replace(operation, arguments=arguments))
            # A delta needs a new version, and a replica that holds an earlier one.
            if operation.verb in ("pull", "prefetch", "copy") and rng.random() < 0.6:
                again = replace(operation, arguments={"source": ORIGIN, "into": arguments["into"]})
                operations += [Operation("write", {"seed": rng.randrange(1000)}), again]
        return operations

    def settle(self) -> None:
        super().settle()
        for line in self._log()[self._logged :].splitlines():
            if "refused a delta" in line:
                raise Finding("wrong base", line)

    def _values(self, seed: int, agreeing: bool) -> Values:
        """Every version differs from one and the same values in a few places."""
        usual, own = (draw_values(each, self._size, False) for each in (0, seed))
        changed = np.random.default_rng(seed).random((self._size, self._size)) < _CHANGED
        values = {name: np.where(changed, own[name], usual[name]) for name in usual}
        return Spec(tied=agreeing, overlapped=agreeing).store(values)

    def _judge_success(self, request: Request, name: str, delivery: ModelDelivery) -> None:
        super()._judge_success(request, name, delivery)
        # No whole copy between nodes is this small: it is less than a quarter of one tensor.
        sent = sum(hop.bytes for hop in request.transfers[0].result.traffic)
        if 0 < sent < self._size**2 // 2:
            self.counts.update(
                ["deltas", *["deltas in a broadcast"] * (len(request.deliveries) > 1)]
            )

    def _log(self) -> str:
        return self.cluster.process().log.read_text()
