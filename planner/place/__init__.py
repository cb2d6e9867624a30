"""Pass 3: turns trees of nodes into trees of devices, and merges their pieces into flows.

`flows.place_flows` is the entry point. The pass may import the earlier passes, `model` and `lp`.
"""
