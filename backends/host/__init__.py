"""The backend of host devices: shared memory inside a node, and TCP between nodes.

It may import the kernel and the transport, and nothing that needs a GPU.
"""
