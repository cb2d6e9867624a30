"""The ranks attached to this node: their memory, their locks and the versions that they hold.

It may ask `workers` to map memory, and reports each change to the coordinator.
"""
