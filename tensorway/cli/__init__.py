"""The `tensorway` command.

`dispatch` imports one of `commands`, which use `jobs`, `checks` and `views`. This is the top layer:
it may import every other package, and none imports it.
"""
