"""The backend of host devices. It copies through shared memory, and sends to other workers.

It may import the kernel and the transport's interface, but nothing that needs a GPU.
"""
