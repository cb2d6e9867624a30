"""Values, errors and limits that every other package shares.

This is the lowest layer: it imports no other package of ours.
"""
