"""Carries messages over gRPC and Unix sockets, and matches replies to their requests.

It does not look inside the messages, and may import only `core`.
"""
