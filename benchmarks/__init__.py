"""Measures of speed and memory, each beside its limit or a peer from the same run.

Each module with a `main` is one benchmark. A benchmark may import `peers`, `support`, `report`,
`timing` and `rigs`, but never another benchmark or a test.
"""
