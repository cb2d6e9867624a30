"""Helpers that the conformance suite shares with the GPU backend's own tests."""

import time

from rigs.conformance.harness import TIMEOUT, Scene
from rigs.conformance.tensors import random_bits, split


def broadcast(cluster, shapes, replicas, topology=None, name="", **options):
    source = split(cluster, f"from{name}", "a0", shapes)
    destinations = [split(cluster, f"to{name}-{each}", each, shapes) for each in replicas.split()]
    return Scene(cluster, source, destinations, random_bits, topology, **options)


def until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
