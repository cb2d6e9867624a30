"""The backend of one GPU: NCCL between GPUs, TCP through pinned memory, and the copy kernel."""
