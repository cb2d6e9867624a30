"""Proves a plan right from its programs and the problem.

It must not import any pass, so that a pass's mistake cannot hide itself.
"""

from tensorway.planner.verifier.checks import verify

__all__ = ["verify"]
