"""The plans that the coordinator keeps, and the rules for dropping them.

A `Planner` is the only state in the planner, and only the Executor's thread may touch it. This
folder may import the passes.
"""
