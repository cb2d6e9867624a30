"""Data connections between workers, for every backend.

It may import the kernel, and neither backend.
"""
