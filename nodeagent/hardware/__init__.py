"""Finds this node's devices, fabrics, NICs and addresses when the agent starts.

It may use NVML, and must never initialise CUDA.
"""
