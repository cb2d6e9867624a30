"""Compares the FSDP2 example's weight sync with torch's, and measures the trainer's cost."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.support.report import Result, show

_MB = 1e6


def main() -> list[Result]:
    measured = _run_job()
    sync, stall, memory = measured["sync"], measured["stall"], measured["memory"]
    ours = sync["tensorway"]
    broadcast = min(sync["one broadcast"], sync["overlapped broadcasts"])
    small, large = memory
    growth = (large["kept"] - small["kept"]) / (large["shards"] - small["shards"])
    peak_growth = (large["peak"] - small["peak"]) / (large["shards"] - small["shards"])
    return [
        Result(
            "Sync, against full_tensor() and broadcast",
            broadcast / ours,
            at_least=8,
            detail=f"{ours * 1e3:.0f} ms against {broadcast * 1e3:.0f} ms",
        ),
        Result(
            "Sync, against a checkpoint on a RAM disk",
            sync["checkpoint"] / ours,
            at_least=8,
            detail=f"{ours * 1e3:.0f} ms against {sync['checkpoint'] * 1e3:.0f} ms",
        ),
        Result(
            "A trainer rank's extra memory, per added byte of shards",
            max(growth, peak_growth),
            "bytes",
            at_most=0.01,
            detail="; ".join(
                f"{each['shards'] / _MB:.0f} MB of shards: {each['kept'] / _MB:+.1f} MB, "
                f"{each['peak'] / _MB:+.1f} MB at the peak"
                for each in memory
            ),
        ),
        Result(
            "Stall with snapshots and a frozen replica, against memcpy",
            stall["write"] / stall["memcpy"],
            at_most=1.5,
            detail=f"{stall['write'] * 1e3:.1f} ms against {stall['memcpy'] * 1e3:.1f} ms",
        ),
    ]


def _run_job() -> dict:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory(prefix="tensorway-benchmark-", dir="/dev/shm") as ram_disk:
        job = ["--nproc-per-node=5", "-m", "benchmarks.support.weight_sync_job", ram_disk]
        subprocess.run(
            [sys.executable, *launcher, *job],
            cwd=Path(__file__).parents[1],
            env=environment,
            stdout=sys.stderr,
            check=True,
        )
        return json.loads(Path(ram_disk, "measured.json").read_text())


if __name__ == "__main__":
    show(main())
