"""Pass 2: chooses the trees of nodes that each group of pieces travels down.

`choose.route` is the entry point. The pass chooses nodes and networks, but not devices. It may
import `match`, `model` and `lp`.
"""
