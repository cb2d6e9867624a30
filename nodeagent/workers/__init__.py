"""Worker processes, and the agent's handles on them.

`main` runs in the worker, and is the only module of the agent that creates a backend.
"""
