"""The CPUs and GPUs to which a launcher has confined a process.

torchrun and srun can confine each rank to its own few. One rank starts the agent, but the agent
serves all the ranks of its node, so `TorchrunCluster` gives it the union of theirs.
"""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_GPU_VARIABLE = "CUDA_VISIBLE_DEVICES"


class Binding(NamedTuple):
    cpus: list[int]
    gpus: list[str] | None  # the entries of CUDA_VISIBLE_DEVICES, or None if it is unset

    @classmethod
    def of_this_process(cls) -> "Binding":
        visible = os.environ.get(_GPU_VARIABLE)
        gpus = None if visible is None else visible.replace(",", " ").split()
        return cls(sorted(os.sched_getaffinity(0)), gpus)

    @classmethod
    def union(cls, bindings: Iterable["Binding"]) -> "Binding":
        """Keeps the GPUs in the ranks' order, so that they are numbered as for the whole job."""
        cpus, gpus = zip(*bindings, strict=True)
        named = dict.fromkeys(gpu for own in gpus for gpu in own or ())
        return cls(sorted(set().union(*cpus)), None if None in gpus else list(named))

    @classmethod
    def decode(cls, text: str) -> "Binding":
        return cls(*json.loads(text))

    def encode(self) -> str:
        return json.dumps(self)

    def environment(self) -> dict[str, str | None]:
        return {_GPU_VARIABLE: None if self.gpus is None else ",".join(self.gpus)}

    @contextlib.contextmanager
    def for_children(self) -> Iterator[None]:
        """A process started in this block gets these CPUs. It affects only the calling thread."""
        own = os.sched_getaffinity(0)
        os.sched_setaffinity(0, self.cpus)
        try:
            yield
        finally:
            os.sched_setaffinity(0, own)
