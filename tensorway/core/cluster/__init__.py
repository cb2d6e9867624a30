"""Describes the hardware: nodes, devices, registers and networks.

These are plain values, and know nothing of tensors.
"""
