"""One GPU's resources: CUDA streams, kernels, registers, tables and mapped client memory.

This folder calls the CUDA driver. It knows nothing of NCCL, of sockets or of a run's progress.
"""
