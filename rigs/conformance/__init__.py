"""Drives real backends with real plans, and no coordinator or agent.

Expected values come from NumPy slices of whole tensors.
"""
