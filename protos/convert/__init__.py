"""Turns our values into protobuf messages, and back.

It does no I/O, and may import the stubs and `core`.
"""
