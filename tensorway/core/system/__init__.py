"""Helpers over the operating system: addresses, credentials, sockets, processes and Linux calls.

The package knows nothing of tensors or plans.
"""
