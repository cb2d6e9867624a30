"""Finds this node's devices, fabrics and addresses when the agent starts.

It may use NVML, and must never initialise CUDA.
"""
