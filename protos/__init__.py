"""The wire contract: `.proto` files and their generated stubs.

`convert` turns messages into our values and back, and `streams` carries them. It may import only
`core`.
"""
