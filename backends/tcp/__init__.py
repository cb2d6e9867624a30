"""The TCP transport: authenticated data connections between workers.

`transport.TcpTransport` implements `backends.transport`. It may import the kernel, but neither
backend, and no backend imports it.
"""
