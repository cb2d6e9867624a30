"""Where GPU tests run: on this machine's GPUs if it has any, and otherwise on the doubles."""

from dataclasses import dataclass

import pytest

from rigs import doubles
from tensorway.nodeagent.hardware.gpus import find_gpus, find_peer_access

REAL_UUIDS = tuple(gpu.uuid for gpu in find_gpus())
BEST = "hardware" if REAL_UUIDS else "doubles"

needs_real_gpu = pytest.mark.skipif(not REAL_UUIDS, reason="this machine has no GPU")


@dataclass(frozen=True)
class Machine:
    uuids: tuple
    environment: dict
    is_real: bool

    @property
    def has_peer_access(self):
        """Whether every GPU can read every other. Some real ones cannot."""
        if not self.is_real or len(self.uuids) == 1:
            return True
        return any(len(group) == len(self.uuids) for group in find_peer_access(find_gpus()))


def on_doubles(**settings):
    uuids = tuple(map(doubles.uuid_of, range(settings.setdefault("gpus", 6))))
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(uuids))))}
    return Machine(uuids, doubles.environment(**settings) | visible, False)


def best_machine(**settings_of_doubles):
    return Machine(REAL_UUIDS, {}, True) if REAL_UUIDS else on_doubles(**settings_of_doubles)
