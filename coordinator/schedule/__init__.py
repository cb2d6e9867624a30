"""Decides which deliveries start, and what becomes of them when their attempt ends.

`scheduler` is the Executor's way in. It may import `attempt`, `planning`, `resolve` and `registry`.
"""
