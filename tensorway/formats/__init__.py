"""Reads and writes the files that users keep: cluster files, job files and checkpoints.

The command line, `launch` and the agents' jobs use it. It imports only `core`.
"""
