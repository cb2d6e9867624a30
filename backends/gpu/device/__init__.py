"""One GPU's resources: streams, kernels, registers, tables and mapped client memory.

It calls the CUDA driver, and knows nothing of NCCL, of sockets or of a run's progress.
"""
