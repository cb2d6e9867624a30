"""The values, errors, limits and operating-system helpers that the other packages share.

This is the lowest layer: it imports no other package of ours.
"""
