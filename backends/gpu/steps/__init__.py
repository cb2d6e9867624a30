"""What all the steps of a GPU run share, and the steps that need no NCCL.

Steps run on the engine's thread. This folder may import `device`, but not `nccl`.
"""
