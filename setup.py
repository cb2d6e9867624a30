"""The copy kernel's C extension. All else about the build is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

KERNEL = Extension(
    "tensorway.backends.kernel._native",
    sources=sorted(glob("backends/kernel/*.c")),
    depends=sorted(glob("backends/kernel/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    # No -march: AVX2 is chosen at run time, so one build serves every machine of its kind.
    extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden"],
    py_limited_api=True,
)

setup(ext_modules=[KERNEL], options={"bdist_wheel": {"py_limited_api": "cp311"}})
