"""Communicators between pairs of GPUs, and the steps that send and receive through them.

No other folder of the backend calls NCCL. This one may import `steps` and `device`.
"""
