"""Backends run the planner's programs on a device, inside a worker process.

`host` and `gpu` both implement `interface`, and share `kernel` and the TCP transport. They know
plans and memory, but not locks or versions, and import neither the planner nor the agent.
"""
