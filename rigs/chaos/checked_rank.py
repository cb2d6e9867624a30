"""A client process that holds one rank, runs commands, and checks every byte that it reads."""

import contextlib
import json
import sys
import threading
import time
from typing import Any

import numpy as np

import tensorway as tw

_READ_SECONDS = 0.005
_PAUSE_SECONDS = 0.06
_REUSED = 0xDEADBEEF


def weights(shape: tuple[int, int], version: int) -> np.ndarray:
    """Every element depends on its place, and every byte changes with the version."""
    places = np.arange(shape[0] * shape[1], dtype=np.uint32).reshape(shape)
    return places * np.uint32(2654435761) + np.uint32(version * 0x9E3779B1 % 2**32)


def sparse_weights(shape: tuple[int, int], version: int) -> np.ndarray:
    """Each version changes an eighth of the elements, so that a delta takes time enough to hit."""
    usual = weights(shape, 0)
    return np.where(usual >> 28 == version % 16, weights(shape, version), usual)


class CheckedRank:
    """The rank holds part `rank` of `world_size`, along `dim`, of one tensor of `shape`.

    With `snapshots` it also has `deltas`, which pay only if its values are `sparse`.
    """

    def __init__(
        self,
        socket: str,
        name: str,
        shape: list[int],
        rank: int = 0,
        world_size: int = 1,
        dim: int = 0,
        staged: bool = False,
        versioned: bool = True,
        sparse: bool = False,
        snapshots: int = 0,
    ) -> None:
        self._socket, self._name, self._shape = socket, name, (shape[0], shape[1])
        self._options = {"rank": rank, "world_size": world_size, "versioned": versioned}
        self._options |= {"snapshots": snapshots, "deltas": snapshots > 0}
        self._weights = sparse_weights if sparse else weights
        size = shape[dim] // world_size
        self._part = (slice(None),) * dim + (slice(rank * size, (rank + 1) * size),)
        self._offset = [rank * size * (axis == dim) for axis in (0, 1)]
        self._extent = [size if axis == dim else shape[axis] for axis in (0, 1)]
        self._staged = staged
        self._client: Any = None
        self._transfer: Any = None
        self._expected: tuple[int, np.ndarray] | None = None
        self._held = contextlib.ExitStack()
        self._reused: np.ndarray | None = None
        self._wrong: list[str] = []
        self._reads = 0

    def attach(self) -> None:
        """Connects and attaches from the start, as a client must after its agent has died."""
        if self._client is not None:
            self._client.close()
        self._client = tw.connect(self._socket)
        array = (np.zeros if self._staged else self._client.empty)(self._extent, np.uint32)
        shard = tw.Shard(array, self._shape, self._offset, dims=("page", "slot"))
        self._rank = self._client.attach(self._name, {"w": shard}, **self._options), array

    def write(self, version: int, timeout: float) -> None:
        """Writes in two halves, so that a copy that ignored the lock would mix versions."""
        (handle, array), values = self._rank, self._values(version)
        with handle.write(version, timeout):
            array[::2] = values[::2]
            time.sleep(_READ_SECONDS)
            array[1::2] = values[1::2]

    def fill(self, version: int) -> None:
        self._rank[1][...] = self._values(version)

    def read(self, timeout: float) -> int:
        handle, array = self._rank
        with handle.read(timeout) as version:
            time.sleep(_READ_SECONDS)
            self._compare(array, self._values(version), f"version {version}")
        self._reads += 1
        return version

    def keep_reading(self) -> None:
        def loop() -> None:
            while True:
                time.sleep(_PAUSE_SECONDS)
                with contextlib.suppress(tw.TensorwayError):
                    self.read(1.0)

        threading.Thread(target=loop, daemon=True).start()

    def hold(self, version: int | None = None) -> None:
        """Enters `read`, or `write` if given a version, and stays there until `leave`."""
        handle = self._rank[0]
        self._held.enter_context(handle.read() if version is None else handle.write(version))

    def leave(self) -> None:
        self._held.close()

    def pull(self, source: str, version: int | None, verify: bool = False, chunk: int = 0) -> None:
        hints = tw.Hints(chunk_size=chunk or None)
        self._follow(self._rank[0].pull(source, version, verify=verify, hints=hints))

    def copy(self, source: str, destinations: list[str], version: int) -> None:
        self._follow(self._client.copy(source, destinations, version))

    def fetch_pages(self, source: str, pages: list[int], version: int, tag: str = "") -> None:
        """Overwrites the pages as soon as the copy is done, as a server that reuses them would."""

        def reuse(transfer: tw.Transfer) -> None:
            if not any(transfer.result.destinations.values()):
                self._compare(array[pages], self._values(version)[pages], "the fetched pages")
            array[pages] = _REUSED
            self._reused = array

        handle, array = self._rank
        self._check_reused()
        self._reused, array[...] = None, _REUSED
        theirs = self._client.tensors(source).select(page=pages)
        options = {"tag": tag, "when_ready": True} if tag else {}
        self._follow(self._client.copy(theirs, handle.select(page=pages), **options), reuse)

    def ready(self, tag: str) -> None:
        self._rank[0].ready(tag)

    def outcome(self, timeout: float) -> dict[str, Any]:
        """Returns each destination's error and the time of the end. Raises if it has not ended."""
        transfer = self._transfer
        try:
            transfer.wait(timeout)
        except tw.TensorwayError:
            if not transfer.done():
                raise
        self._follower.join()
        errors = {name: e and str(e) for name, e in transfer.result.destinations.items()}
        sent = [hop.bytes for hop in transfer.result.traffic]
        is_delta = 0 < sum(sent) < transfer.result.bytes
        return {"errors": errors, "at": self._ended_at, "is_delta": is_delta}

    def cancel(self) -> None:
        if self._transfer is not None:
            self._transfer.cancel()

    def findings(self) -> dict[str, Any]:
        """Returns the wrong bytes that were seen, and the number of reads, since the last call."""
        self._check_reused()
        found = {"wrong": self._wrong, "reads": self._reads}
        self._wrong, self._reads = [], 0
        return found

    def _follow(self, transfer: tw.Transfer, then: Any = None) -> None:
        def follow() -> None:
            with contextlib.suppress(tw.TensorwayError):
                transfer.wait()
            self._ended_at = time.monotonic()
            if then is not None:
                then(transfer)

        self._transfer, self._follower = transfer, threading.Thread(target=follow, daemon=True)
        self._follower.start()

    def _values(self, version: int) -> np.ndarray:
        expected = self._expected
        if expected is None or expected[0] != version:
            expected = self._expected = version, self._weights(self._shape, version)[self._part]
        return expected[1]

    def _check_reused(self) -> None:
        if self._reused is not None:
            self._compare(self._reused, _REUSED, "pages that were reused once the copy was done")

    def _compare(self, found: np.ndarray, expected: Any, what: str) -> None:
        if count := np.count_nonzero(found != expected):
            self._wrong.append(f"{self._name}: {count:,} elements are wrong in {what}")


def _run_command(rank: CheckedRank, number: int, command: str, arguments: list[Any]) -> None:
    try:
        answer = [number, getattr(rank, command)(*arguments), None, None]
    except Exception as error:
        answer = [number, None, type(error).__name__, str(error)]
    sys.stdout.write(json.dumps(answer) + "\n")
    sys.stdout.flush()


if __name__ == "__main__":
    _rank = CheckedRank(**json.loads(sys.argv[1]))
    for _line in sys.stdin:
        threading.Thread(target=_run_command, args=(_rank, *json.loads(_line)), daemon=True).start()
