"""A user's process. It runs under either release, and so, but for `prefetch`, uses 0.1.0's API.

Each line of stdin is a call, as JSON. Each gets one line of stdout. Tensors travel in .npz files.
"""

import json
import sys
import traceback

import ml_dtypes
import numpy as np

import tensorway as tw

WAIT = 60


class ShardedSet:
    """Two ranks, on a node's two devices, that split each of the file's tensors along `dim`."""

    def __init__(self, socket, name, file, dtype, dim, dims=None, **options):
        self.client, self.dim, self.arrays, self.ranks = tw.connect(socket), dim, [], []
        dtype = getattr(ml_dtypes, dtype, dtype)
        for rank in range(2):
            arrays, shards = {}, {}
            for key, whole in np.load(file).items():
                parts = np.array_split(whole, 2, dim)
                arrays[key] = self.client.empty(parts[rank].shape, dtype)
                arrays[key][...] = parts[rank]
                offset = [0] * whole.ndim
                offset[dim] = rank * parts[0].shape[dim]
                shards[key] = tw.Shard(arrays[key], whole.shape, offset, dims)
            self.arrays.append(arrays)
            place = {"rank": rank, "world_size": 2, "device": f"cpu:{rank}"}
            self.ranks.append(self.client.attach(name, shards, **place, **options))

    def change_one(self, version):
        """Writes a version in which each shard's first element is its number."""
        for rank, arrays in zip(self.ranks, self.arrays, strict=True):
            with rank.write(version, timeout=WAIT):
                for array in arrays.values():
                    array.flat[0] = version

    def write(self, version):
        for rank in self.ranks:
            with rank.write(version, timeout=WAIT):
                pass  # The shards were filled before they were attached.

    def pull(self, source, hints, verify=True):
        pulls = [rank.pull(source, verify=verify, hints=tw.Hints(**hints)) for rank in self.ranks]
        results = [pull.wait(WAIT) for pull in pulls]
        return summary(results[0])

    def prefetch(self, source):
        fetches = [rank.prefetch(source) for rank in self.ranks]
        results = [fetch.wait(WAIT) for fetch in fetches]
        return summary(results[0])

    def share_sent(self, source, hints):
        """Pulls, and returns the share of the shards' bytes that the busiest hop carried."""
        pulls = [rank.pull(source, hints=tw.Hints(**hints)) for rank in self.ranks]
        result, _ = (pull.wait(WAIT) for pull in pulls)
        return max(hop.bytes for hop in result.traffic) / result.bytes

    def read(self):
        versions = []
        for rank in self.ranks:
            with rank.read(timeout=WAIT) as version:
                versions.append(version)
        return versions

    def broadcast(self, destinations):
        return summary(self.client.copy(self.ranks[0], destinations, verify=True).wait(WAIT))

    def send_pages(self, destination, read, written, hints, tag):
        copy = self.client.copy(
            self.ranks[0].select(page=read),
            self.client.tensors(destination).select(page=written),
            hints=tw.Hints(**hints),
            tag=tag,
            when_ready=tag is not None,
        )
        for rank in self.ranks if tag else ():
            rank.ready(tag)
        return summary(copy.wait(WAIT))

    def await_arrival(self, tag):
        for rank in self.ranks:
            rank.arrival(tag).wait(WAIT)

    def dump(self, file):
        """Each whole tensor's bytes, since an .npz file cannot hold bfloat16."""
        first, second = self.arrays
        wholes = {key: np.concatenate([first[key], second[key]], self.dim) for key in first}
        np.savez(file, **{key: np.frombuffer(each.tobytes(), "u1") for key, each in wholes.items()})

    def close(self):
        self.client.close()


def summary(result):
    hops = sorted({(hop.sender, hop.receiver) for hop in result.traffic})
    return {"version": result.version, "verified": result.verified, "hops": hops}


def main():
    sets = {}
    for line in sys.stdin:
        name, method, arguments = json.loads(line)
        try:
            if method == "attach":
                sets[name], answer = ShardedSet(name=name, **arguments), {}
            else:
                answer = {"value": getattr(sets[name], method)(**arguments)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
