"""How much memory and how many CPUs this process may use, inside a container or a Slurm job.

/proc/meminfo and the CPU affinity describe the whole machine. The limits that Linux enforces are
those of the process's control group and of its ancestors, in version 1 or 2 of that interface.
"""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path("/")
# The files that hold a group's limit and its use, and the prefix in memory.stat of the figures that
# include its descendants. Version 2 comes first.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


class AvailableMemory(NamedTuple):
    nbytes: int
    limited_by: str  # the group whose limit is the nearest, or "" if the machine runs out first


def usable_cpus() -> int:
    """The number of threads that can run all the time. More of them would be throttled."""
    counts = [len(os.sched_getaffinity(0))]
    for group in _groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            # A group has only one version's files, and writes no limit as "max" or as -1.
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / f).read_text() for f in files).split())
                if quota > 0:
                    counts.append(math.ceil(quota / period))
    return min(counts)


def available_memory() -> AvailableMemory:
    """Cached files count as available, because Linux drops them first. Shared memory does not."""
    found = [AvailableMemory(psutil.virtual_memory().available, "")]
    for group in _groups("memory"):
        for limit_file, used_file, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                limit, used = (int((group / name).read_text()) for name in (limit_file, used_file))
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                cached = sum(int(stat.get(f"{prefix}{k}_file", 0)) for k in ("active", "inactive"))
                # Containers may all see their own group at one path, but not with one inode.
                name = f"cgroup {group.stat().st_ino}"
                found.append(AvailableMemory(max(limit - used + cached, 0), name))
    return min(found)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of the ancestors that it can see."""
    # Version 2 has one hierarchy, for which no controller is named.
    paths: dict[str, Path] = {}
    for line in _lines("proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), Path(path))
    for line in _lines("proc/self/mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split()
        is_first_version = kind == "cgroup" and controller in options.split(",")
        own = paths.get(controller) if is_first_version else kind == "cgroup2" and paths.get("")
        # A container's mount often starts at its own group, rather than at the machine's root.
        top, mount_point = mount.split()[3:5]
        if own and own.is_relative_to(top):
            below = own.relative_to(top)
            for group in (below, *below.parents):
                yield ROOT / mount_point.lstrip("/") / group


def _lines(file: str) -> list[str]:
    try:
        return (ROOT / file).read_text(errors="replace").splitlines()
    except OSError:
        return []
