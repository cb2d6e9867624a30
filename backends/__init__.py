"""Backends run the planner's programs on a device, inside a worker process.

The worker gets its backend from `factory` and calls it through `interface`. `host` and `gpu` are
the two backends. They share their bookkeeping (`base`) and the copy kernel (`kernel`), and they
reach other workers through `transport`, which `tcp` implements.

Backends know plans and memory, but not locks or versions. They import neither the planner nor the
agent.
"""
