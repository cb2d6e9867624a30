"""The files that users write and keep: cluster files, job files and checkpoints.

It may import only `core`.
"""
