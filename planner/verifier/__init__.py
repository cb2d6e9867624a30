"""Proves a plan correct from its programs and the problem.

It must not import any pass, so that a mistake in a pass cannot also be in the check.
"""

from tensorway.planner.verifier.checks import verify

__all__ = ["verify"]
