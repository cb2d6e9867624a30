"""Host and GPU memory that another process can map.

The client allocates it and workers map it. It may import only `core`, and loads CUDA on first use.
"""
