"""Divides a node's traffic among several trees of its GPUs, where one tree would be too slow.

Only `place` and the lower bound call it. It may import `match`, `model` and `lp`.
"""
