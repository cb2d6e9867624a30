"""The wire contract: `.proto` files and their generated stubs.

`convert` turns messages into our values and back, and `streams` carries messages between processes.
This package may import only `core`.
"""
