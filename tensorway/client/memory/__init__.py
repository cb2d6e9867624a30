"""Reads the user's arrays into shards, and makes them reachable by a worker.

It may import `rpc`, and imports `pytorch` only once the user has imported torch.
"""
