"""The backend of one GPU. It uses NCCL between GPUs, and the transport through pinned memory.

One thread, the `engine`, queues all of the runs' work on the GPU. This folder may import the kernel
and the transport's interface, but not the host backend.
"""
