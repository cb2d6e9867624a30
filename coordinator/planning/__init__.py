"""Gets plans for the Executor: from the cache, at once, or from a child process.

It may import the planner, and does not read the registries.
"""
