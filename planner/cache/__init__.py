"""The plans that the coordinator keeps, and the rules for dropping them.

This is the planner's only state, and only the Executor's thread may touch it. It may import the
passes.
"""
