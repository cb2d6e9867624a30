"""Limits on memory and CPUs, read from made-up trees in the formats of the kernel's manual."""

import os
from types import SimpleNamespace

import psutil
import pytest

from tensorway.backends.host.copiers import CopierPool
from tensorway.core.system import cgroups

GIB = 1 << 30
SECOND = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
FIRST = (
    "31 24 0:27 /docker/ab /sys/fs/cgroup/memory ro master:9 - cgroup cgroup rw,memory\n"
    "32 24 0:28 /docker/ab /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
    "33 24 0:29 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """It has 64 CPUs and 100 GiB available."""
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIB))

    def write(own, mounts, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in {"proc/self/cgroup": own, "proc/self/mountinfo": mounts, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".removesuffix("\n") + "\n")

    return write


def test_the_nearest_limit_counts_even_if_an_ancestor_sets_it(machine):
    files = {
        "job/cpu.max": "250000 100000",
        "job/memory.max": 8 * GIB,
        "job/memory.current": 7 * GIB,
        "job/memory.stat": f"file {4 * GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}",
        "job/step/cpu.max": "max 100000",
        "job/step/memory.max": "max",
        "job/step/memory.current": GIB,
        "other/cpu.max": "100000 100000",
    }
    machine("0::/job/step", SECOND, files)
    assert cgroups.usable_cpus() == CopierPool(None).count == 3
    assert cgroups.available_memory().nbytes == 4 * GIB
    assert cgroups.available_memory().limited_by


def test_a_container_that_sees_only_its_own_group_of_version_1(machine):
    files = {
        "cpu,cpuacct/cpu.cfs_quota_us": 50_000,
        "cpu,cpuacct/cpu.cfs_period_us": 100_000,
        "memory/memory.limit_in_bytes": 4 * GIB,
        "memory/memory.usage_in_bytes": 3 * GIB,
        "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
    }
    machine("5:memory:/docker/ab\n4:cpu,cpuacct:/docker/ab\n0::/", FIRST, files)
    assert (cgroups.usable_cpus(), cgroups.available_memory().nbytes) == (1, 2 * GIB)


def test_without_a_limit_the_machine_counts(machine):
    assert (cgroups.usable_cpus(), cgroups.available_memory()) == (64, (100 * GIB, ""))
    files = {
        "cpu,cpuacct/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/cpu.cfs_period_us": 100_000,
        "memory/memory.limit_in_bytes": 9223372036854771712,
        "memory/memory.usage_in_bytes": GIB,
        "memory/memory.stat": "cache 0",
    }
    machine("5:memory:/docker/ab\n4:cpu,cpuacct:/docker/ab", FIRST, files)
    assert (cgroups.usable_cpus(), cgroups.available_memory()) == (64, (100 * GIB, ""))
