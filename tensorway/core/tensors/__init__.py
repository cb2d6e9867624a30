"""Tensors and their parts: dtypes, boxes, shards, layouts, and where shards lie in memory.

These are plain values. They may import `cluster`, to name a device.
"""
