"""The C extensions. All else about the build is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup


def extension(name: str, sources: list[str]) -> Extension:
    return Extension(
        name,
        sources=sources,
        depends=sorted(glob("backends/kernel/*.h")),
        include_dirs=["backends/kernel"],
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        # No -march: AVX2 is chosen at run time, so one build serves every machine of its kind.
        extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden"],
        py_limited_api=True,
    )


KERNEL = extension("tensorway.backends.kernel._native", sorted(glob("backends/kernel/*.c")))
RECORD = extension(
    "tensorway.memory._record", ["tensorway/memory/record.c", "backends/kernel/cast.c"]
)

setup(ext_modules=[KERNEL, RECORD], options={"bdist_wheel": {"py_limited_api": "cp311"}})
