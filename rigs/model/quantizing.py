"""The quantising strand: the weights strand, with replicas that hold their router quantised."""

import random
from dataclasses import replace

from rigs.model import sequences
from rigs.model.oracle import ORIGIN, ModelDelivery
from rigs.model.strand import Operation
from rigs.model.weights import Request, Weights

# The formats whose blocks a replica's shards do not cut, by the dimension that its ranks share out.
_ALIGNED = {
    1: ["fp8-channel", "int8-channel"],
    0: ["fp8-channel", "int8-channel", "mxfp8"],
    None: ["fp8-channel", "int8-channel", "mxfp8", "fp8-block", "fp8-block-ue8m0"],
}


class Quantizing(Weights):
    seeds_apart = 3

    @staticmethod
    def draw(rng: random.Random, length: int) -> list[Operation]:
        operations, usual = [], rng.choice(_ALIGNED[None])
        for operation in sequences.draw(rng, length):
            arguments = operation.arguments
            if operation.verb == "attach" and arguments["name"] != ORIGIN and rng.random() < 0.7:
                # Most take the same format where they can, so that they may serve each other.
                formats = _ALIGNED[arguments.get("split")]
                format = usual if usual in formats and rng.random() < 0.7 else rng.choice(formats)
                arguments = arguments | {"router_format": format}
            operations.append(replace(operation, arguments=arguments))
        return operations

    def _judge_success(self, request: Request, name: str, delivery: ModelDelivery) -> None:
        super()._judge_success(request, name, delivery)
        if delivery.destination.spec.router_format and "router" in delivery.names:
            self.counts["into a quantised tensor"] += 1
