"""The `tensorway` command.

`dispatch` imports one module of `commands`, and those use `jobs`, `checks` and `views`. This is the
top layer: it may import every other package, and none of them imports it.
"""
