"""The steps of a run that need no NCCL, and what all steps share.

They run on the engine's thread, and may import `device`.
"""
