"""Reads and writes tensors on disk, and fetches them from a model hub or a store.

A job's local paths are all opened through `data_dir`, which keeps them inside the agent's data
folder. Nothing here knows about job files.
"""
