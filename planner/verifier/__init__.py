from tensorway.planner.verifier.checks import verify

__all__ = ["verify"]
