"""Carries messages over gRPC and Unix sockets, without looking inside them.

It may import only `core`.
"""
