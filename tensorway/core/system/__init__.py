"""What we need of the operating system: addresses, credentials, sockets and processes.

It knows nothing of tensors or plans.
"""
