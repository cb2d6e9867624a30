"""Host and GPU memory that another process can map.

The client allocates it, and workers map it. The package may import only `core`, and loads CUDA on
first use.
"""
