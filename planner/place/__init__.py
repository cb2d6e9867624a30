"""Pass 3: turns trees of nodes into trees of devices, and makes the flows that take them.

`choose.place_flows` is the entry point. The pass may import the earlier passes, `model` and `lp`.
"""
