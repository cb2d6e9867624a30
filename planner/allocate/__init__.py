"""Pass 4: gives flows their stripes, channels, lanes, slots and chunk sizes.

`stripes.add_stripes` runs first, and then `chunks.allocate`. The pass may import the earlier passes
and `model`.
"""
