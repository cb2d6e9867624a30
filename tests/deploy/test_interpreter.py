"""Nothing depends on how Python was built. `make check-pythons` runs this on other Pythons too."""

import ast
import errno
import fcntl
import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tensorway.core.system import linux

ROOT = Path(__file__).parents[2]
HEADERS = ("fcntl.h", "netinet/tcp.h", "stdio.h", "sys/mman.h", "sys/socket.h", "linux/mman.h")
# What these modules hold is decided by the headers that Python was built with.
SYSTEM_MODULES = {"errno", "fcntl", "mmap", "os", "resource", "select", "signal", "socket", "time"}


def test_the_constants_are_those_of_this_machines_headers(tmp_path):
    ours = {name: value for name, value in vars(linux).items() if name.isupper()}
    lines = ["#define _GNU_SOURCE", *(f"#include <{header}>" for header in HEADERS)]
    lines.append("int main(void) {")
    for name in ours:  # old headers lack the newest of them
        lines += [f"#ifdef {name}", f'printf("{name} %d\\n", {name});', "#endif"]
    (tmp_path / "show.c").write_text("\n".join([*lines, "}"]))
    subprocess.run(["gcc", "show.c", "-o", "show"], cwd=tmp_path, check=True, timeout=60)
    shown = subprocess.check_output([tmp_path / "show"], text=True, timeout=60)
    theirs = {name: int(value) for name, value in map(str.split, shown.splitlines())}
    assert ours.keys() - theirs.keys() <= {"MADV_POPULATE_READ", "MADV_POPULATE_WRITE"}
    assert theirs.pop("SOMAXCONN") in (128, linux.SOMAXCONN)  # glibc raised it in 2.31
    assert theirs == {name: ours[name] for name in theirs}


def test_a_memfd_has_its_name_and_flags():
    with open(linux.memfd_create("é", linux.MFD_CLOEXEC | linux.MFD_ALLOW_SEALING), "rb") as file:
        fd = file.fileno()
        assert os.readlink(f"/proc/self/fd/{fd}") == "/memfd:é (deleted)"
        assert not os.get_inheritable(fd)
        os.ftruncate(fd, 100)
        fcntl.fcntl(fd, linux.F_ADD_SEALS, linux.F_SEAL_SHRINK)
        assert fcntl.fcntl(fd, linux.F_GET_SEALS) & linux.F_SEAL_SHRINK
        with pytest.raises(PermissionError):
            os.ftruncate(fd, 99)


def test_a_refused_memfd_raises_the_kernels_error():
    with pytest.raises(OSError) as caught:
        linux.memfd_create("too long" * 100, 0)
    assert caught.value.errno == errno.EINVAL


def test_the_kernel_uses_avx2_where_the_processor_has_it():
    has_avx2 = {"avx2", "f16c"} <= set(Path("/proc/cpuinfo").read_text().split())
    program = "from tensorway.backends.kernel import _native; print(_native.use_vectors(True))"
    command = [sys.executable, "-P", "-c", program]
    assert subprocess.check_output(command, text=True, timeout=60).strip() == str(has_avx2)


def system_names(source):
    """Each (module, name) that the source takes from one of SYSTEM_MODULES."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name(module), name) if module in imported & SYSTEM_MODULES:
                yield module, name
            case ast.ImportFrom(module, names) if module in SYSTEM_MODULES:
                yield from ((module, each.name) for each in names)


def test_this_python_has_every_system_name_that_we_use():
    """This reaches the code that the other tests do not run on this Python, such as the GPU's."""
    files = [
        Path(folder, name)
        for top in ("tensorway", "examples")
        for folder, _, names in os.walk(ROOT / top, followlinks=True)
        for name in names
        if name.endswith(".py")
    ]
    used = {pair for file in files for pair in system_names(file.read_text())}
    assert {("os", "eventfd"), ("time", "monotonic_ns")} <= used
    assert not {pair for pair in used if not hasattr(importlib.import_module(pair[0]), pair[1])}
