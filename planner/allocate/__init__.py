"""Pass 4: gives flows their channels, stripes, lanes, slots and chunk sizes.

It may import the earlier passes and `model`.
"""
