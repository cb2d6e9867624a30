"""Pass 3: turns trees of nodes into trees of devices, and merges their pieces into flows.

It may import the earlier passes, `model` and `lp`.
"""
