"""Finds the released Tensorway, which tests and benchmarks compare with today's.

The Makefile names the commit, and installs it from git history into an environment of its own.
"""

from pathlib import Path

HOME = Path(__file__).parents[1] / ".venv-released"


def python() -> Path:
    """Returns the interpreter that has the release. Run it outside the checkout."""
    if not (HOME / ".ready").exists():
        raise RuntimeError(f"the release is not installed: run `make {HOME.name}/.ready`")
    return HOME / "bin/python"
