"""A trainer or a replica that keeps going through an upgrade, using only the API of 0.1.0.

Its arguments are the set's name and the agent's socket. It prints a line for each event:
`attached`, `version N` for a version that it wrote or read, or `wrong N` if the bytes differed.
"""

import contextlib
import itertools
import sys
import time

import numpy as np

import tensorway as tw

WAIT = 5
SHAPE = (256, 1024)
RAMP = np.arange(np.prod(SHAPE), dtype=np.int64).reshape(SHAPE)
NAME, SOCKET = sys.argv[1:]
versions = itertools.count(1)


def attach(client, dim):
    """Two ranks, which split the tensor along `dim`. Gives each one's set, memory and slice."""
    ranks = []
    for rank, part in enumerate(np.split(RAMP, 2, dim)):
        local = client.empty(part.shape, part.dtype)
        shard = tw.Shard(local, SHAPE, [rank * part.shape[d] * (d == dim) for d in range(2)])
        ranks.append((client.attach(NAME, {"w": shard}, rank=rank, world_size=2), local, part))
    print("attached", flush=True)
    return ranks


def train(client):
    ranks = attach(client, 0)
    for version in versions:
        for weights, local, part in ranks:
            with weights.write(version, timeout=WAIT):
                local[...] = part * version
        print("version", version, flush=True)
        time.sleep(0.03)


def serve(client):
    ranks = attach(client, 1)
    while True:
        try:
            for pull in [weights.pull("policy") for weights, _, _ in ranks]:
                pull.wait(WAIT)
        except tw.TensorwayError:
            time.sleep(0.05)
        # It reads after a failed pull too, which must then raise or give one whole version.
        for rank in ranks:
            read(*rank)
        time.sleep(0.01)


def read(weights, local, part):
    try:
        with weights.read(timeout=WAIT) as version:
            is_right = np.array_equal(local, part * version)
            print("version" if is_right else "wrong", version, flush=True)
    except tw.TensorwayError as error:
        if "has gone" in str(error):  # The agent has, so this client must connect again.
            raise


while True:
    with contextlib.suppress(tw.TensorwayError), tw.connect(SOCKET) as client:
        (train if NAME == "policy" else serve)(client)
    time.sleep(0.05)
