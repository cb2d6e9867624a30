"""The backend of one GPU: NCCL between GPUs, TCP through pinned memory, and the copy kernel.

One thread, the `engine`, gives the GPU all of its work. It may import the kernel and the transport,
but not the host backend.
"""
