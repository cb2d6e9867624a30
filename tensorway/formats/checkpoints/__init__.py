"""Reads and writes tensors on disk, and fetches them from a model hub.

A job's local paths are opened through `data_dir`, which keeps them inside the agent's folder. It
knows nothing of job files.
"""
